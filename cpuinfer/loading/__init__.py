"""Loading turns settings into running models. `start.py` calls the other modules in order."""

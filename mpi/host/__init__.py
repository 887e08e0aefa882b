"""What one host offers, and which part of it each rank takes."""

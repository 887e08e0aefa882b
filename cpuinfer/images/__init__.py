"""From an image's file to the tiles that a vision tower takes."""

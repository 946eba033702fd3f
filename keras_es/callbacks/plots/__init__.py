"""The callbacks that draw a picture. Only these need matplotlib."""

"""What the Python tests share. Fixtures are in conftest.py."""

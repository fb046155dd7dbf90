"""Measures what hardening costs nginx. Run `python -m bench --help`."""

"""End-to-end tests of the `harden` command."""

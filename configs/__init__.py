"""The built-in recipes. This directory installs as `person_search.configs`."""

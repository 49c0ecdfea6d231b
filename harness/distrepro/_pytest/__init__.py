"""The pytest plugin: marked tests on ranks, and cases as tests."""

"""The hunts, a package each. `distrepro.hunting.example` says how one is written."""

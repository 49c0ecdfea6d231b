"""The bundled cases: a folder for each package, and a file for each case. Installed as `distrepro_repros`."""

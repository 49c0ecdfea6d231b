"""The bundled cases, one file each. Installed as `distrepro_repros`."""

from distrepro.frameworks import Package

PACKAGE = Package(
    "grain",
    # Where a user has turned it on, `import grain` starts a metrics server on every interface.
    variables={"ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY": "false"},
    extra=["grain", "torch"],
    undeclared={"<=0.2.3": "jax"},
    repository="https://github.com/google/grain",
)

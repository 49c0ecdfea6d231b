"""MaxText. Its first release is imported as `MaxText`."""

MODULES = ("maxtext", "MaxText")
ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "2"}  # TensorFlow's start-up notes would bury a rank's own output

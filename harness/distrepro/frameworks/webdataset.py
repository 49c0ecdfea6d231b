from distrepro.frameworks import Package

PACKAGE = Package(
    "webdataset",
    extra=["webdataset", "torch"],
    repository="https://github.com/webdataset/webdataset",
)

from distrepro.frameworks import Package

PACKAGE = Package("torchdata", extra=["torchdata"], repository="https://github.com/meta-pytorch/data")

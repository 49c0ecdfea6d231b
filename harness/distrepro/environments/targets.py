"""What an environment is built for."""

from dataclasses import dataclass

from distrepro.environments.sources.repository import Commit


@dataclass(frozen=True)
class Target:
    """A release of a package, or a commit."""

    package: str
    version: str = ""
    commit: Commit | None = None

    def __str__(self) -> str:
        return f"{self.package} {self.commit.hash[:10] if self.commit else self.version}"

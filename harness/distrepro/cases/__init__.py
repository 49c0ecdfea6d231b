"""What a case is, its verdict, and reusable invariants. Case files import the two names below."""

from distrepro.cases.model import Case, NotOffered

__all__ = ["Case", "NotOffered"]

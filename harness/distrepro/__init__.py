"""Tests on N real ranks, and a record of which release has which distributed-training bug.

A rank imports this before pytest starts, which pytest would warn of without the word PYTEST_DONT_REWRITE.
"""

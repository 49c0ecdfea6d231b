"""Tests on N real ranks, and a record of which release has which distributed-training bug."""

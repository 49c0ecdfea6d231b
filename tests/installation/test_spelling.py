import pytest

from distrepro.installation.spelling import is_slip, respelt


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("json.decoder:JSONDecodr", "json.decoder:JSONDecoder"),
        ("json.decoder:JsonDecoder", "json.decoder:JSONDecoder"),
        ("json.decodre:JSONDecoder", "json.decoder:JSONDecoder"),
        ("json.decoders:JSONDecoder.rawdecode", "json.decoder:JSONDecoder.raw_decode"),
        ("json:laods", "json:loads"),
        ("json.scanner:JSONDecoder.raw_decode", "json:JSONDecoder.raw_decode"),
        ("json.decoder:JSONDecoder.stream", ""),
        ("json.decoders:Streamer", ""),
        ("json.streams:JSONDecoder", ""),
        ("no_such_package:loads", ""),
    ],
)
def test_the_place_that_was_meant(written, meant):
    assert respelt([written]) == meant


@pytest.mark.parametrize(
    ("written", "real"),
    [
        ("Optimizer_Stage3", "Optimizer_Stage2"),
        ("FSDP2", "FSDP"),
        ("SeedableRandomSampler", "RandomSampler"),
        ("gather_object", "scatter_object"),
    ],
)
def test_a_related_name_is_no_slip(written, real):
    assert not is_slip(written, real)

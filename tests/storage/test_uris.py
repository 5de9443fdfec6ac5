"""Secrets in URIs."""

import pytest

from wormi_ray.storage.paths import format_location, resolve_location
from wormi_ray.utils.uris import redact_text, redact_uri

PASSWORDS = ["hush", "hu/sh", "hu@sh", "hu?sh", "hu#sh", "hu:sh", "12/hush", "h/u?s=h@+ %", "hu%2Fsh"]
OPTIONS = "region=us-east-1&scheme=http&endpoint_override=127.0.0.1:9"


@pytest.mark.parametrize("password", [*PASSWORDS, "hu@s/h"])
def test_redact_uri_removes_credentials_and_keeps_location(password):
    uri = f"s3://key:{password}@bucket/run?{OPTIONS}"
    assert redact_uri(uri) == f"s3://bucket/run?{OPTIONS}"
    assert format_location(uri, "report.html") == "s3://bucket/run/report.html"


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://bucket/run?secret_key=a@b&region=x&unknown=c", "s3://bucket/run?region=x"),
        ("s3://key:hush@bucket/run?session_token=a@b", "s3://bucket/run"),
        (
            "s3://bucket/run?endpoint_override=http://a:b@host:9",
            "s3://bucket/run?endpoint_override=http://host:9",
        ),
        ("abfs://box@me.dfs.core.windows.net/run?sv=1&sig=a", "abfs://box@me.dfs.core.windows.net/run"),
        ("abfs://:hush@me.blob.core.windows.net/box", "abfs://me.blob.core.windows.net/box"),
        ("https://token@host/a?level=3&api_key=a&X-Amz-Signature=b", "https://host/a?level=3"),
        ("postgresql://me:hu/sh@host:5432/db?password=a", "postgresql://host:5432/db"),
    ],
)
def test_redact_uri_removes_secret_options(uri, expected):
    assert redact_uri(uri) == expected


@pytest.mark.parametrize(
    "text",
    [
        "runs/a:b@c?token=d",
        "s3://bucket/run@2",
        "gs://anonymous@bucket/run@2",
        "hdfs://me@host:8020/run@2?replication=2",
        "hf://datasets/me/games@main/train",
        "http://[::1]:8080/@me?author=a@b&keyboard=us&",
        "file:///data/run",
    ],
)
def test_redact_uri_returns_text_unchanged_when_it_has_no_secret(text):
    assert redact_uri(text) == text


@pytest.mark.parametrize("password", PASSWORDS)
def test_resolve_location_appends_to_the_path_of_the_storage_uri(password, monkeypatch):
    monkeypatch.setenv("WORMI_STORAGE", f"s3://key:{password}@bucket/wormi/?{OPTIONS}")
    assert resolve_location("runs/a") == f"s3://key:{password}@bucket/wormi/runs/a?{OPTIONS}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3:/key:hu/sh@bucket/a.yaml is not a file", "s3://bucket/a.yaml is not a file"),
        ("kwargs ({'db': 'redis://me:hu'sh@host/0', 'n': 1})", "kwargs ({'db': 'redis://host/0', 'n': 1})"),
        ("db=https://host?token=a x=gs://b?location=eu", "db=https://host x=gs://b?location=eu"),
        ("see http://host:80/a, or mail me@host", "see http://host:80/a, or mail me@host"),
    ],
)
def test_redact_text_redacts_each_uri_in_a_message(text, expected):
    assert redact_text(text) == expected

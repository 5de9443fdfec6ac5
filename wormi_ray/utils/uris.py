"""Separate the secrets in a URI from the parts that locate its data.

`urllib.parse` ends the authority at the first `/`, `?` or `#`, and a pasted password may contain all three.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Self
from urllib.parse import quote, unquote

_BUCKET_SCHEMES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss"}
"""These have no port, so a colon in the authority starts a password."""
_PUBLIC_USER_SCHEMES = {"abfs", "abfss", "hdfs", "viewfs"}
"""The user is Azure's container or Hadoop's account name. In other schemes it may be a key or a token."""
_PUBLIC_BUCKET_OPTIONS = {
    "allow_bucket_creation",
    "allow_bucket_deletion",
    "allow_delayed_open",
    "background_writes",
    "blob_storage_authority",
    "credential_kind",
    "dfs_storage_authority",
    "enable_tls",
    "endpoint_override",
    "location",
    "project_id",
    "region",
    "retry_limit_seconds",
    "scheme",
    "smart_defaults",
    "tls_ca_dir_path",
    "tls_ca_file_path",
    "tls_verify_certificates",
}
"""The options of pyarrow's object stores that are not secret. Every other option of a bucket URI is."""
_SECRET_OPTION = re.compile(
    r"auth(?!or(?!iz))|bearer|cred|jwt|key(?![a-z]{2})|keyid|pass(?:w|p|c|$)|pwd|secret|session|signature|token"
    r"|(?<![a-z])(?:code|pw|sas|sig)$",
    re.IGNORECASE,
)
"""Matches the names of secret options in schemes whose options are not known, such as `https`."""
_HOST_AND_PORT = re.compile(r"(\[[^]]*\]|[^:]*)(:\d+)?")


@dataclass(frozen=True, repr=False)
class Uri:
    """The parts of `scheme://userinfo@address?query`, as they were typed. `address` is the host and path."""

    scheme: str
    userinfo: str
    address: str
    query: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split `text`. A password extends to the last `@` before the query, whatever it contains."""
        scheme, _, rest = text.partition("://")
        authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
        has_password = ":" in authority.rpartition("@")[0] or (
            "@" not in authority
            and ":" in authority
            and (scheme.lower() in _BUCKET_SCHEMES or not _HOST_AND_PORT.fullmatch(authority))
        )
        if has_password:
            query_start = re.compile(r"\?[\w.-]+=").search(rest, rest.find("@") + 1)
            separator_index = rest.rfind("@", 0, query_start.start() if query_start else len(rest))
        else:
            separator_index = authority.rfind("@")
        address, _, query = rest[separator_index + 1 :].partition("?")
        return cls(scheme, rest[: max(separator_index, 0)], address, query)

    @property
    def is_ambiguous(self) -> bool:
        """Return whether an `@` may be in either the password or the path, as in `s3://a:b@c/d@e`."""
        return "/" in self.userinfo.partition("@")[2]

    def format(self) -> str:
        """Join the parts, including the secret ones."""
        userinfo = f"{self.userinfo}@" if self.userinfo else ""
        query = f"?{self.query}" if self.query else ""
        return f"{self.scheme}://{userinfo}{self.address}{query}"

    def encode_userinfo(self) -> Self:
        """Percent-encode the user and password, so that a strict parser splits the URI as `parse` did."""
        userinfo = quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", self.userinfo), safe=":%")
        return replace(self, userinfo=userinfo)

    def remove_secrets(self) -> Self:
        """Return the URI without its credentials and secret options."""
        user = self.userinfo.partition(":")[0]
        is_public_user = self.scheme.lower() in _PUBLIC_USER_SCHEMES or self.userinfo == "anonymous"
        options = [
            _remove_nested_credentials(option)
            for option in self.query.split("&")
            if not self._is_secret_option(option)
        ]
        return replace(self, userinfo=user if is_public_user else "", query="&".join(options))

    def redact_message(self, message: str) -> str:
        """Return a library's `message` without this URI's secrets, percent-encoded or not."""
        public_uri = self.remove_secrets()
        encoded_uri = self.encode_userinfo()
        secrets = {encoded_uri.userinfo.partition(":")[2] or encoded_uri.userinfo} - {public_uri.userinfo}
        secrets |= {
            option.partition("=")[2]
            for option in self.query.split("&")
            if option not in public_uri.query.split("&")
        }
        for option in self.query.split("&"):  # a library may show a nested address without its scheme
            secrets.update(re.findall(r"^(?:\w+://)?+[^/:]*:(.*)@", unquote(option.partition("=")[2])))
        secrets |= set(map(unquote, secrets))
        parts = message.split(encoded_uri.format())
        for secret in sorted(secrets - {""}, key=len, reverse=True):
            parts = [part.replace(secret, "***") for part in parts]
        return public_uri.format().join(parts)

    def _is_secret_option(self, option: str) -> bool:
        name = unquote(option.partition("=")[0])
        if self.scheme.lower() in _BUCKET_SCHEMES:
            return name not in _PUBLIC_BUCKET_OPTIONS
        return bool(_SECRET_OPTION.search(name))


def _remove_nested_credentials(option: str) -> str:
    """Remove `user:password@` from an `option` whose value is an address, as in `proxy=http://a:b@c`."""
    name, _, value = option.partition("=")
    match = re.fullmatch(r"(\w+://)?+[^/:]*:.*@(.*)", unquote(value))
    return f"{name}={quote((match[1] or '') + match[2], safe=':/')}" if match else option


_URI_IN_TEXT = re.compile(
    r"""(?<![\w+.-])(?P<scheme>[\w+.-]++)://?+(?P<rest>(?:[^\s"'@:]*+:[^\s@]*+@)?[^\s"']*)"""
)


def redact_uri(text: str) -> str:
    """Return `text` without a URI's credentials and secret options. Any other `text` is unchanged.

    Options that locate the data, such as `endpoint_override` and `region`, are kept, so the result still
    works when the credentials come from the environment.
    """
    if not is_uri(text):
        return text
    uri = Uri.parse(text)
    redacted = uri.remove_secrets()
    return text if redacted == uri else redacted.format()


def redact_text(text: str) -> str:
    """Return a message with `redact_uri` applied to each URI in it. A URI ends at white space or a quote."""

    def redact_match(match: re.Match[str]) -> str:
        uri = f"{match['scheme']}://{match['rest']}"  # `Path` collapses the two slashes into one
        return match[0] if (redacted := redact_uri(uri)) == uri else redacted

    return _URI_IN_TEXT.sub(redact_match, text)


def is_uri(name: str) -> bool:
    """Return whether `name` is a URI and not a local path."""
    return "://" in name


def redact_uris(tree: Any) -> Any:
    """Return the JSON value `tree` with the credentials removed from every URI in it."""
    if isinstance(tree, dict):
        return {key: redact_uris(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [redact_uris(value) for value in tree]
    return redact_uri(tree) if isinstance(tree, str) else tree

"""Translates obstore's exceptions into errors that name the cause and the remedy.

obstore reports an S3 reply's status and body only inside the text of its exception. That text also holds the store's
address, so the whole text goes only to the log. A client is told only what this module picks out of it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from obstore.exceptions import BaseError

from normserve.errors import NormserveError, StoreFull, Unavailable

_STATUS = re.compile(r"non-2xx status code: (\d{3})([A-Za-z ]*)")
_CODE = re.compile(r"<Code>(\w{1,64})</Code>")
_REGION = re.compile(r"<Region>([\w.-]{1,64})</Region>")
_FULL = re.compile(r"507 Insufficient Storage|<Code>\w*(QuotaExceeded|StorageFull)</Code>")

_WRONG_REGION = "the bucket is in another region; set AWS_REGION to the bucket's"
_EXPIRED_TOKEN = "this server's session token has expired; renew AWS_SESSION_TOKEN and restart"
_ADVICE_BY_CODE = {
    "AccessDenied": "this server's credentials need s3:GetObject, PutObject, DeleteObject and ListBucket",
    "AuthorizationHeaderMalformed": "check AWS_REGION and AWS_ACCESS_KEY_ID",
    "ExpiredToken": _EXPIRED_TOKEN,
    "IllegalLocationConstraintException": _WRONG_REGION,
    "InvalidAccessKeyId": "it does not know this server's AWS_ACCESS_KEY_ID",
    "InvalidToken": "this server's AWS_SESSION_TOKEN is not valid",
    "NoSuchBucket": "create the bucket, or correct --store",
    "NotImplemented": "it may lack conditional writes (If-None-Match), which a plan store needs",
    "RequestTimeTooSkewed": "this server's clock is wrong",
    "SignatureDoesNotMatch": "this server's AWS_SECRET_ACCESS_KEY does not belong to its key id",
    "TokenRefreshRequired": _EXPIRED_TOKEN,
}
# For failures that come with no error code: a pattern in obstore's text, and the message. The first match counts.
_OTHER_CAUSES = {
    # Without credentials in its variables, obstore asks the cloud's instance metadata service at this path.
    "/latest/api/token": "has no credentials from this server; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "redirect without LOCATION": f"answers with a redirect: {_WRONG_REGION}",
    "status code: 40[13]": "refuses this server's credentials",
    "InvalidCertificate": "has a TLS certificate that this server does not trust",
    "InvalidContentType": "does not speak TLS; its endpoint may need http://",
    "NotPartial": "does not serve byte ranges; check that AWS_ENDPOINT_URL is an S3 endpoint",
    "dns error": "cannot be reached: its host name does not resolve",
    "ConnectionRefused": "cannot be reached: it refuses connections",
    "TimedOut|kind: Timeout": "cannot be reached: it does not answer in time",
}


def status_of(error: Exception) -> int | None:
    """The HTTP status, if the store answered at all."""
    return int(found[1]) if (found := _STATUS.search(str(error))) else None


def explain(text: str) -> NormserveError:
    """The error to report for an obstore exception that has this text."""
    if _FULL.search(text):
        return StoreFull("The plan store is full; delete plans, or raise the bucket's quota")
    if code := _CODE.search(text):
        advice = _ADVICE_BY_CODE.get(code[1])
        if code[1] == "AuthorizationHeaderMalformed" and (region := _REGION.search(text)):
            advice = f"the bucket is in another region; set AWS_REGION to {region[1]}"
        return Unavailable(f"The plan store answers {code[1]}" + (f": {advice}" if advice else ""))
    for pattern, cause in _OTHER_CAUSES.items():
        if re.search(pattern, text):
            return Unavailable(f"The plan store {cause}")
    if status := _STATUS.search(text):
        return Unavailable(f"The plan store answers {status[1]}{status[2]}, with no S3 error code; check its endpoint")
    return Unavailable("The plan store cannot be reached")


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise explain(str(error)) from error

"""Failures of one request that a worker reports and a gateway recognises."""

LOGITS_NOT_FINITE = (
    "The model's logits for this request hold NaN or an infinity: its values overflowed, or the device "
    "is faulty."
)
NO_TOKEN_LEFT = "No token is left to sample under"  # and then the request's rules, by name

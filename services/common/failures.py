"""Failures of one request that a worker reports and a gateway counts."""

LOGITS_NOT_FINITE = (
    "The model's logits for this request hold NaN or an infinity: its values overflowed, or the device "
    "is faulty."
)

"""Each codec, under its name in the service file."""

from headrace.schemas.codecs.codec import Codec
from headrace.schemas.codecs.native.codec import NativeCodec
from headrace.schemas.codecs.oip.codec import OipCodec
from headrace.schemas.codecs.record.codec import RecordCodec

CODECS: dict[str, type[Codec]] = {"native": NativeCodec, "record": RecordCodec, "oip": OipCodec}

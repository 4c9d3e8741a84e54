"""Stop strings under SentencePiece's decoding, which drops a first space and joins bytes into characters."""

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from rollwright.engines.builtin.stops import StopFilter
from tests import tiny

TEXT = "a 日本語\né😀😀 a"


@pytest.mark.parametrize("stop", ["\n", " ", "語", "😀😀", "é", "😀 a"])
def test_an_answer_stops_at_the_token_that_completes_the_string(stop):
    words = {"a": 256, "▁": 257} | {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(words, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    ids, asked = tokenizer.encode(TEXT.replace(" ", "▁")).ids, tiny.request([256], stop=(stop,))
    (stops := StopFilter(len(words), tokenizer.decode)).watch(asked.sampling)
    ends = np.flatnonzero(stops.may_stop(np.array(ids, np.int32))) + 1
    end = next(end for end in ends if asked.has_stop_string(ids[:end], 1, tokenizer.decode))
    assert tokenizer.decode(ids[:end]) == TEXT[: TEXT.index(stop) + len(stop)]

import sys

import pytest

from support import ROOT, spawn


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap reads /proc")
@pytest.mark.parametrize("parser", ["records", "frames"])
def test_damaged_input_is_read_or_refused_within_a_memory_cap(parser, tmp_path):
    ran = spawn([sys.executable, ROOT / "tests/helpers/fuzzing.py", parser, tmp_path])
    assert ran.status == 0, ran.stderr[-2000:]
    assert min(ran.result["read"], ran.result["refused"]) > 100

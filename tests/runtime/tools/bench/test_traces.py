"""Reading traces in Azure's and Mooncake's formats."""

import pytest

from baton_runtime.tools.bench.traces import TraceError, TraceRequest, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-02-29 23:59:59.7500000,1200,40\n2024-03-01 00:00:01.2500000,30,7\n"
MOONCAKE = (
    '{"timestamp": 500, "input_length": 1200, "output_length": 40, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 2000, "input_length": 30, "output_length": 7, "hash_ids": [3]}\n'
)
EXPECTED = {
    AZURE: [TraceRequest(0, 1200, 40), TraceRequest(1.5, 30, 7)],
    MOONCAKE: [TraceRequest(0, 1200, 40, (0, 1, 2)), TraceRequest(1.5, 30, 7, (3,))],
}


def swap_rows(text):
    *head, first, second = text.splitlines()
    return "\n".join([*head, second, first]).encode()


SAVED = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "unsorted": swap_rows,
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "trace").write_bytes(data)
        return read_trace(tmp_path / "trace")

    return read


@pytest.mark.parametrize("text", EXPECTED, ids=["azure", "mooncake"])
@pytest.mark.parametrize("how", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(read, text, how):
    assert read(SAVED[how](text)) == EXPECTED[text]


@pytest.mark.parametrize(
    "text",
    [
        AZURE.replace("2024-03-01 00:00:01.2500000", "2024-03-01T02:00:01.25+02:00"),
        ',GeneratedTokens,TIMESTAMP,ContextTokens\n0,40.0,"2024-01-01 10:00:00",1200\n'
        "1, 7, 2024-01-01 10:00:01.5, 30",
    ],
)
def test_a_csv_may_have_time_zones_and_further_columns_in_any_order(read, text):
    assert read(text.encode()) == EXPECTED[AZURE]


@pytest.mark.parametrize("text", EXPECTED, ids=["azure", "mooncake"])
def test_another_encoding_is_named_as_the_cause(read, text):
    with pytest.raises(TraceError, match="is not UTF-8 text"):
        read(text.encode("utf-16"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no requests"),
        (HEADER, "has no requests"),
        (AZURE.removeprefix(HEADER), "line 1: a trace is CSV with the header .* in '2024-02-29"),
        (AZURE.replace(",", ";"), "line 1: a trace is CSV with the header .* in 'TIMESTAMP;"),
        (f"Requests by hour,,\n{AZURE}", "line 1: a trace is CSV with the header .* in 'Requests"),
        (AZURE + HEADER, "line 4: .*ContextTokens"),
        (AZURE + "\n01/03/2024 00:00:02,1,1", "line 5: .*datetime, in '01/03/2024 00:00:02"),
        (AZURE + "2024-03-01 00:01,1,1", "line 4: .*datetime, in '2024-03-01 00:01"),
        (AZURE + "1500,1,1", "line 4: .*datetime, in '1500"),
        (AZURE.replace("1200", "1.200"), "line 2: .*ContextTokens"),
        (AZURE.replace("1200", "1,200"), "line 2: there are more cells than the header has"),
        (AZURE.replace(",7", ",-7"), "line 3: .*GeneratedTokens"),
        (AZURE.replace(",7", ""), "line 3: .*GeneratedTokens"),
        (MOONCAKE[:-10], "line 2: .*truncated"),
        (MOONCAKE.replace('"output_length": 7, ', ""), "line 2: .*output_length"),
        (MOONCAKE.replace("2000", '"nan"'), "line 2: .*timestamp"),
        (MOONCAKE.replace("[3]", "[3, 4]"), "line 2: 2 hash_ids do not fit an input_length of 30"),
    ],
)
def test_a_fault_is_named_with_its_line(read, text, message):
    with pytest.raises(TraceError, match=message):
        read(text.encode())


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match=r"cannot read .*absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv")

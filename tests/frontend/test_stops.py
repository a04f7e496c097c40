import random

from yoke.frontend.stops import StopFilter


def cut_whole_text(text, stops, keep_stop):
    """The slow way: grow the text a character at a time until it ends with a stop."""
    for end in range(len(text) + 1):
        if hits := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(hits, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


def test_any_split_gives_the_same_text_and_holds_no_more_than_it_must():
    rng = random.Random(0)

    def word(longest, shortest=0):
        return "".join(rng.choices("abc", k=rng.randint(shortest, longest)))

    for _ in range(5000):
        stops, keep_stop = [word(6, 1) for _ in range(rng.randint(1, 4))], rng.random() < 0.5
        pieces = [word(4) for _ in range(8)]
        stop_filter, seen, shown = StopFilter(stops, keep_stop), "", ""
        for piece in pieces:
            seen, shown = seen + piece, shown + stop_filter.push(piece)
            if stop_filter.found:
                break
            assert any(stop.startswith(seen[len(shown) :]) for stop in stops)
        shown += stop_filter.flush()
        assert (shown, stop_filter.found) == cut_whole_text("".join(pieces), stops, keep_stop)


def test_no_piece_carries_part_of_a_stop():
    stop_filter = StopFilter(["DEFGH"], keep_stop=False)
    assert [stop_filter.push(piece) for piece in ("ABC", "DEF", "G", "HI")] == ["ABC", "", "", ""]


def test_a_stop_counts_only_if_it_ends_while_armed():
    stop_filter = StopFilter(["ab"], keep_stop=False)
    shown = stop_filter.push("ab", armed=False) + stop_filter.push("xa", armed=False) + stop_filter.push("b")
    assert (shown, stop_filter.found) == ("abx", "ab")

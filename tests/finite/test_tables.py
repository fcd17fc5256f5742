"""Sequences and tables as people hold them give the same chain as clean ones, or a clear error."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmc
from jaxmc import MarkovChain
from tests.finite.support import OZ, WEATHER, close, scaled

KEY = jax.random.key(0)
ROWS, PANEL = ["aabb", "abaa", "bbba"], [[0.5, 0.5], [0.4, 0.6]]
WIDE = pd.DataFrame(map(list, ROWS), pd.Index([7, 8, 9], name="id"), ["t1", "t2", "t3", "t4"])
LONG = pd.DataFrame({"id": [7, 8, 9] * 4, "t": np.repeat(range(4), 3), "state": WIDE.to_numpy().T.ravel()})
SHUFFLED, NAMES = LONG.sample(frac=1, random_state=0), {"state": "state", "subject": "id", "time": "t"}


def csv(text, **options):
    return pd.read_csv(io.StringIO(text), **options)


def gapped(gap, x="x", y="y"):
    return [x, x, y, gap, y, x, y, y]


@pytest.mark.parametrize(
    ("data", "missing", "states"),
    [
        *((gapped(gap), None, "xy") for gap in (None, np.nan, pd.NA, pd.NaT, np.ma.masked)),
        *(
            (pd.Series(gapped(None), dtype=dtype), None, "xy")
            for dtype in (object, "str", "string", "category")
        ),
        (pd.Categorical(gapped(None)), None, "xy"),
        (np.array(gapped(np.nan, 1, 2)), None, [1, 2]),
        (pd.Series(gapped(None, 2**60, 2**60 + 1), dtype="Int64"), None, [2**60, 2**60 + 1]),
        (np.ma.masked_equal(gapped(5, 0, 1), 5), None, [0, 1]),
        ([np.ma.masked_equal(gapped("?"), "?")], None, "xy"),
        (np.ma.masked_equal([gapped(5, 0, 1)] * 2, 5), None, [0, 1]),
        (np.array(gapped(-1, 0, 1)), -1, [0, 1]),
        (jax.numpy.array(gapped(-1, 0, 1)), [-1, 99], [0, 1]),
        ("xxy_yxyy", "_", "xy"),
        (csv("s\nx\nx\ny\n-1\ny\nx\ny\ny"), -1, "xy"),
    ],
)
def test_pairs_that_touch_a_gap_are_left_out(data, missing, states):
    chain = MarkovChain.fit(data, missing=missing)
    close(chain.matrix, [[1 / 3, 2 / 3], [1 / 2, 1 / 2]])
    assert list(map(repr, chain.states)) == list(map(repr, states))
    copies = len(data) if np.ndim(data) == 2 and not hasattr(data, "iloc") else 1
    close(chain.log_likelihood(data, missing=missing), copies * np.log(1 / 3 * 4 / 9 / 4))


@given(st.integers(0, 1000), st.integers(1, 3))
def test_counts_match_a_plain_loop(seed, lag):
    rng = np.random.default_rng(seed)
    data, counts = (
        [rng.integers(-1, 3, rng.integers(30)).tolist() for _ in range(4)] + [[0] * 4],
        np.ones((3, 3)),
    )
    for each in data:
        for here, there in zip(each, each[lag:], strict=False):
            counts[here, there] += min(here, there) >= 0
    close(MarkovChain.fit(data, range(3), lag=lag, missing=-1, prior=1).matrix, scaled(counts))


@pytest.mark.parametrize(
    ("data", "layout"),
    [
        (WIDE, {}),
        (WIDE.astype("category"), {}),
        (WIDE.assign(t5=None), {}),
        (WIDE.to_numpy(), {}),
        (csv(WIDE.to_csv(), index_col=0), {}),
        (LONG.pivot(index="id", columns="t", values="state"), {}),
        (dict(enumerate(ROWS)), {}),
        ({f"subject {row}": row for row in ROWS}, {}),
        (WIDE.set_axis(pd.date_range("2024", periods=4, freq="MS"), axis=1), {}),
        ({row: list(row) for row in ROWS}, {}),
        (LONG.groupby("id").state, {}),
        (LONG.groupby("id").state.apply(list), {}),
        (SHUFFLED.groupby("id"), {"state": "state", "time": "t"}),
        (SHUFFLED, NAMES),
        (SHUFFLED.set_index(["id", "t"]).state, {"subject": "id", "time": "t"}),
        (SHUFFLED.assign(t=SHUFFLED.t / 10), NAMES),
        (SHUFFLED.assign(t=pd.date_range("2024-01-31", periods=4, freq="ME")[SHUFFLED.t]), NAMES),
        (SHUFFLED.assign(t=pd.period_range("2024", periods=4, freq="Q")[SHUFFLED.t]), NAMES),
        (SHUFFLED.assign(t=pd.date_range("2024-03-29", periods=4, tz="Europe/Paris")[SHUFFLED.t]), NAMES),
    ],
)
def test_every_form_of_a_panel_gives_one_chain(data, layout):
    chain = MarkovChain.fit(data, **layout)
    assert chain.states == ("a", "b")
    close(chain.matrix, PANEL)


def test_a_skipped_time_is_a_gap():
    table = pd.DataFrame({"year": [2000, 2001, 2002, 2004, 2005, 2006, 2007], "s": list("xxyyxyy")})
    close(MarkovChain.fit(table, state="s", time="year").matrix, [[1 / 3, 2 / 3], [1 / 2, 1 / 2]])
    close(
        MarkovChain.fit(pd.DataFrame([list(table.s)], columns=table.year)).matrix,
        [[1 / 3, 2 / 3], [1 / 2, 1 / 2]],
    )


def test_a_stray_entry_does_not_split_a_state_in_two():
    chain = MarkovChain.fit(csv("1,1,2,2,.\n1,2,1,1,\n.,2,2,2,1", header=None), missing=".")
    assert chain.states == (1, 2)
    close(chain.matrix, PANEL)


@pytest.mark.parametrize(
    ("data", "layout", "message"),
    [
        (LONG, {}, "column 'id'.*state="),
        (WIDE.reset_index(), {}, "column 'id'"),
        (csv(WIDE.rename_axis(None).to_csv()), {}, "column 'Unnamed: 0'"),
        (WIDE.reset_index(names="who"), {}, "column 'who' holds other labels"),
        (pd.DataFrame([[1, 1, 2], [2, 2, 1], [3, 1, 1]]), {}, "column 0 holds other labels"),
        (WIDE.T.set_axis(pd.date_range("2024", periods=4)), {}, r"table\.T"),
        (WIDE.set_axis(["t1", "t10", "t2", "t3"], axis=1), {}, "'t2' follows 't10'"),
        (pd.DataFrame([[1, 2], [3, 4]], list("ab"), list("ab")), {}, "from_weights"),
        (WIDE.T, {}, r"table\.T"),
        (WIDE.T.set_axis(["subject1", "subject2", "subject3"], axis=1), {}, r"table\.T"),
        (np.array(gapped(np.nan)), {}, "missing='nan'"),
        (WIDE.stack(), {}, "which level"),
        (LONG.to_dict("list"), {}, "key 'id'"),
        (LONG.groupby("id"), {}, "state="),
        (LONG, {"state": "status"}, "'status' is not a column"),
        (LONG, {"state": "state", "time": "t"}, "two observations at time 0"),
        (LONG.assign(t=LONG.t**1.5), NAMES, "not evenly spaced"),
        (LONG.assign(t=LONG.t.astype(str)), NAMES, "to_datetime"),
        (LONG.assign(id=LONG.id.where(LONG.index != 4)), NAMES, "row .*4.* belongs to no subject"),
        (csv("a,b\nb, a", header=None), {}, "differ only in spaces"),
    ],
)
def test_an_ambiguous_panel_is_told_why(data, layout, message):
    with pytest.raises(ValueError, match=message):
        MarkovChain.fit(data, **layout)


@pytest.mark.parametrize(
    ("text", "states"),
    [
        (",1,2\n1,0.9,0.1\n2,0.4,0.6", (1, 2)),
        ("from,1,0\n0,0.1,0.9\n1,0.6,0.4", (0, 1)),
        (",0.5,1.5\n0.5,0.9,0.1\n1.5,0.4,0.6", (0.5, 1.5)),
        (",False,True\nFalse,0.9,0.1\nTrue,0.4,0.6", (False, True)),
        (",1,gone\n1,0.9,0.1\ngone,0.4,0.6", ("1", "gone")),
        (",a,b\n a ,0.9,0.1\nb,0.4,0.6", ("a", "b")),
        ("state, a, b\na, 0.9, 0.1\nb, 0.4, 0.6", ("a", "b")),
        (",a,b,\na,0.9,0.1,\n,,,\nb,0.4,0.6,", ("a", "b")),
    ],
)
@pytest.mark.parametrize("index_col", [0, None])
def test_a_matrix_from_a_csv_file(text, states, index_col):
    chain = MarkovChain(csv(text, index_col=index_col))
    assert tuple(chain.states) == states
    close(chain.matrix, [[0.9, 0.1], [0.4, 0.6]])


@pytest.mark.parametrize("labels", ["abc", [1, 2, 3], [0, 1, 2]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"margins": True},
        {"margins": True, "margins_name": "Total"},
        {"margins": True, "normalize": "index"},
        {"margins": True, "normalize": "all"},
    ],
)
def test_a_crosstab_gives_the_union_of_its_labels_and_no_margins(labels, options):
    path = np.array(list(labels))[[2, 1, 1, 1, 0]]
    table = pd.crosstab(path[:-1], path[1:], **options)
    for form in table, csv(table.to_csv(), index_col=0):
        chain = MarkovChain.from_weights(form, dead_ends="stay")
        assert list(map(str, chain.states)) == list(map(str, labels))
        close(chain.matrix, [[1, 0, 0], [1 / 3, 2 / 3, 0], [0, 1, 0]])


def test_other_labelled_matrices():
    pairs = pd.DataFrame({"here": list("aaaabb"), "there": list("aaabaa")})
    for table in pairs.value_counts(), {"a": {"a": 3, "b": 1}, "b": {"a": 2}}:
        close(MarkovChain.from_weights(table).matrix, [[0.75, 0.25], [1, 0]])
    damage = ["none", "partial", "total"]
    assert MarkovChain(pd.DataFrame(OZ, damage, damage)).states == tuple(damage)
    for table, message in [
        (pairs.value_counts().unstack(), r"\['b', 'b'\] is missing.*fillna"),
        (pd.crosstab(pairs.here, pairs.there, margins=True, margins_name="Summe"), "'Summe'.*sums"),
        (pd.DataFrame(np.eye(2), ["from a", "from b"], ["to a", "to b"]), "none in common"),
    ]:
        with pytest.raises(ValueError, match=message):
            MarkovChain.from_weights(table)


def test_a_prior_goes_by_label():
    prior = pd.DataFrame([[0, 6], [2, 0]], list("ba"), list("ba"))
    close(MarkovChain.fit("aabba", prior=prior).matrix, [[1 / 4, 3 / 4], [7 / 8, 1 / 8]])
    close(MarkovChain.fit("aabba", prior={"b": {"a": 6}}).matrix, [[1 / 2, 1 / 2], [7 / 8, 1 / 8]])
    with pytest.raises(ValueError, match="prior has the label 'c'"):
        MarkovChain.fit("aabba", prior=prior.rename(columns={"a": "c"}))


@pytest.mark.parametrize(
    "names", [("source", "target"), ("From", "To"), ("from_state", "ToNode"), ("u", "target")]
)
def test_the_columns_of_edges_go_by_name(names):
    edges = pd.DataFrame(MarkovChain(OZ, WEATHER).to_edges(), columns=[*names, "weight"])
    close(MarkovChain.from_graph(edges.iloc[:, ::-1], WEATHER).matrix, OZ)
    renamed = edges.rename(columns={"weight": "n"}).iloc[:, [1, 2, 0]]
    close(MarkovChain.from_graph(renamed, WEATHER, weight="n").matrix, OZ)
    with pytest.raises(ValueError, match="weight="):
        MarkovChain.from_graph(renamed.assign(cost=1))
    with pytest.raises(ValueError, match="edge 2 is missing"):
        MarkovChain.from_graph(edges.assign(**{names[0]: edges[names[0]].where(edges.index != 2)}))


@pytest.mark.parametrize("data", ["abbaabac", "abbaabacc"])
def test_the_largest_connected_set_is_fitted_and_the_rest_named(data):
    with pytest.raises(ValueError, match="connected='largest'"):
        MarkovChain.fit(data, reversible=True)
    with pytest.warns(UserWarning, match=r"leaves out 1 of 3 states, \['c'\]"):
        chain = MarkovChain.fit(data, reversible=True, connected="largest")
    assert chain.states == ("a", "b") and chain.left_out == ("c",) and "1 left out" in repr(chain)
    close(chain.matrix, MarkovChain.fit("abbaaba", reversible=True).matrix)


def test_a_fit_reports_times_in_observations():
    path = np.asarray(MarkovChain(OZ).lazy(0.97).simulate(0, key=KEY, num_steps=5000))[0]
    chain = MarkovChain.fit(path, lag=20)
    steps = MarkovChain(chain.matrix)
    assert chain.lag == chain.reverse().lazy().lag == 20 and "lag 20" in repr(chain)
    for name in "implied_timescales", "mixing_time", "mixing_time_bounds", "return_time", "kemeny":
        close(getattr(chain, name)(), 20 * np.array(getattr(steps, name)()))
    close(chain.relaxation_time(), 20 / chain.spectral_gap())
    close(chain.mean_first_passage()[:, 1], chain.hitting_time(1))
    close(chain.hitting_time(1), 20 * steps.hitting_time(1))
    close(chain.implied_timescales(lag=20), chain.implied_timescales())
    close(chain.replace(lag=0.5).absorption_time([1]), 0.5 * steps.absorption_time([1]))
    assert MarkovChain.posterior(path, key=KEY, lag=20, num_draws=2).lag == 20


def test_chapman_kolmogorov_sees_hidden_memory_through_gaps():
    hidden = MarkovChain.from_weights(np.roll(np.eye(4), 1, 1) + 0.1)
    gaps = np.random.default_rng(0).random((3, 500)) < 0.2
    gaps[0, 0] = True
    p_values = [
        jaxmc.chapman_kolmogorov(
            np.ma.array(
                np.asarray(hidden.simulate(0, key=KEY, num_steps=500, num_chains=3)) // lump, mask=gaps
            ),
            key=KEY,
            num_replicates=19,
        ).p_value
        for lump in (1, 2)
    ]
    assert p_values[0] > p_values[1] == 1 / 20

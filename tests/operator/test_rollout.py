from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from baton_operator.rollout import Revision, plan_rollout

ROLES = ("prefill", "decode", "router")


def revisions(tag: str, up: int, roles: tuple[str, ...] = ROLES) -> list[Revision]:
    return [Revision(f"{role}-{tag}", role, 2, up, up) for role in roles]


def test_a_new_resource_starts_every_role_at_once() -> None:
    assert plan_rollout(revisions("a", 0), []).run == {"prefill-a": 2, "decode-a": 2, "router-a": 2}


def test_new_routers_wait_for_the_new_workers() -> None:
    wanted, old = revisions("b", 0), revisions("a", 2)
    assert "router-b" not in plan_rollout(wanted, old + revisions("b", 1, ROLES[:2])).run
    assert "router-b" in plan_rollout(wanted, old + revisions("b", 2, ROLES[:2])).run


def test_old_revisions_go_together_once_all_the_new_are_available() -> None:
    wanted, old = revisions("b", 0), revisions("a", 2)
    assert plan_rollout(wanted, old + revisions("b", 2, ROLES[:2])).remove == ()
    assert plan_rollout(wanted, old + revisions("b", 2)).remove == ("prefill-a", "decode-a", "router-a")


def test_old_workers_count_as_kept_until_the_plan_removes_them() -> None:
    wanted, old = revisions("b", 0), revisions("a", 2)
    assert plan_rollout(wanted, old + revisions("b", 0)).keeps_old_workers
    assert not plan_rollout(wanted, old + revisions("b", 2)).keeps_old_workers
    assert not plan_rollout(wanted, revisions("a", 2, ROLES[2:])).keeps_old_workers


def test_a_revision_that_never_started_goes_at_once() -> None:
    plan = plan_rollout(revisions("c", 0), revisions("a", 2) + revisions("b", 0))
    assert plan.remove == ("prefill-b", "decode-b", "router-b")


def test_an_unchanged_role_that_is_short_of_a_pod_holds_nothing_up() -> None:
    prefill, new = Revision("prefill-a", "prefill", 2, 1, 1), Revision("decode-b", "decode", 1, 1, 1)
    assert plan_rollout([prefill, new], [prefill, new, replace(new, name="decode-a")]).remove == ("decode-a",)


@given(st.lists(st.sampled_from("abc"), min_size=3, max_size=3), st.randoms())
def test_every_role_keeps_its_capacity_and_the_rollout_ends(tags, random) -> None:
    wanted = [Revision(f"{role}-{tag}", role, 2) for role, tag in zip(ROLES, tags, strict=True)]
    live = {revision.name: revision for revision in revisions("a", 2)}
    for _ in range(8):
        plan = plan_rollout(wanted, list(live.values()))
        live = {r.name: r for r in wanted if r.name in plan.run} | live
        live = {name: revision for name, revision in live.items() if name not in plan.remove}
        assert all(sum(r.available for r in live.values() if r.role == role) >= 2 for role in ROLES)
        if starting := [r for r in live.values() if r.available < r.replicas]:
            one = random.choice(starting)
            live[one.name] = replace(one, ready=one.ready + 1, available=one.available + 1)
    assert set(live) == {revision.name for revision in wanted}

"""The informer cache, fed by watches, writes and lists in any order."""

import asyncio

from baton_operator.api.names import SERVICE_LABEL, ResourceKey
from baton_operator.controller.cache import ObjectCache

CHAT = ResourceKey("apps", "chat")


def service(name, version, owner="chat"):
    metadata = {"namespace": "apps", "name": name, "uid": name, "resourceVersion": str(version)}
    return {"metadata": metadata | {"labels": {SERVICE_LABEL: owner}}}


def versions(cache, key=CHAT):
    return {
        c["metadata"]["name"]: int(c["metadata"]["resourceVersion"]) for c in cache.children("Service", key)
    }


def test_late_news_neither_rewinds_an_object_nor_brings_it_back():
    cache = ObjectCache(lambda key: None)
    for body in (service("a", 10), service("a", 9), service("b", 11)):
        cache.put("Service", body)
    cache.remove("Service", service("b", 13))
    cache.put("Service", service("b", 12))
    assert versions(cache) == {"a": 10}
    cache.put("Service", service("b", 14))  # it had only lost its label
    cache.remove("Service", service("b", 13))
    assert versions(cache) == {"a": 10, "b": 14}


def test_a_relabelled_object_requeues_both_resources():
    changed = []
    cache = ObjectCache(changed.append)
    cache.put("Service", service("a", 1))
    changed.clear()
    cache.put("Service", service("a", 2, owner="other"))
    assert changed == [CHAT, ResourceKey("apps", "other")]
    assert (versions(cache), versions(cache, changed[1])) == ({}, {"a": 2})


def test_a_list_mends_what_the_watch_missed_and_spares_what_came_meanwhile():
    cache = ObjectCache(lambda key: None)
    for name in ("missed", "deleted", "restored"):
        cache.put("Service", service(name, 5))

    async def listing():
        yield service("deleted", 5)
        cache.remove("Service", service("deleted", 7))
        cache.put("Service", service("created", 8))
        yield service("restored", 2)

    asyncio.run(cache.refill("Service", "apps", listing()))
    assert versions(cache) == {"created": 8, "restored": 2}


def test_a_list_of_one_namespace_says_nothing_of_another():
    async def nothing():
        for body in ():
            yield body

    cache = ObjectCache(lambda key: None)
    cache.put("Service", service("a", 5))
    for namespace, left in [("other", {"a": 5}), ("", {})]:
        asyncio.run(cache.refill("Service", namespace, nothing()))
        assert versions(cache) == left

"""The file servers of the claims that hold adapters."""

from baton_operator.api.values import Values
from baton_operator.manifests.file_server import file_server_objects, served_adapters
from baton_runtime.claims import ClaimPath
from tests.support.manifests import container, deployments, flags, resource
from tests.support.specs import adapters_from, drafting


def objects(**spec):
    return file_server_objects(resource(**spec), Values(), [*deployments(**spec).values()])


def test_a_claim_that_the_workers_mount_gets_no_server():
    spec = drafting("EAGLE3", "pvc://heads/v1") | {"model": "pvc://models/a", "cache": {"claimName": "cache"}}
    spec |= adapters_from(a="pvc://models/x", b="pvc://cache/x", c="pvc://heads/x", d="a/c@v1", e="/x")
    assert objects(**spec) == []
    mounts = {mount["mountPath"]: mount.get("readOnly") for mount in container(**spec)["volumeMounts"]}
    assert all(mounts[f"/mnt/baton-sources/{claim}"] for claim in ("models", "cache", "heads"))


def test_each_other_claim_gets_one_server_at_the_address_that_workers_are_given():
    spec = adapters_from(a="pvc://tuned/a", b="pvc://tuned/b", c="pvc://other.v1")
    policy, service, *servers = objects(**spec)
    claims = {}
    for template in (server["spec"]["template"] for server in servers):
        pod, labels = template["spec"], template["metadata"]["labels"].items()
        assert (
            service["spec"]["selector"].items() <= labels and pod["subdomain"] == service["metadata"]["name"]
        )
        assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels
        [server], volume = pod["containers"], pod["volumes"][-1]
        assert {"name": volume["name"], "mountPath": flags(server).folder, "readOnly": True} in server[
            "volumeMounts"
        ]
        claims[f"{pod['hostname']}.{pod['subdomain']}:{flags(server).port}"] = volume["persistentVolumeClaim"]
    assert len(servers) == 2
    for source in (ClaimPath.parse(adapter.source) for adapter in served_adapters(resource(**spec))):
        assert claims[source.server] == {"claimName": source.claim, "readOnly": True}


def test_a_server_reads_as_the_workers_user_and_takes_no_gpu():
    template = {"spec": {"securityContext": {"supplementalGroups": [7]}, "nodeSelector": {"pool": "h100"}}}
    *_, server = objects(podTemplate=template, **adapters_from(a="pvc://tuned/a"))
    pod = server["spec"]["template"]["spec"]
    assert pod["securityContext"]["supplementalGroups"] == [7] and "nodeSelector" not in pod
    assert pod["containers"][0]["resources"]["limits"].keys() == {"cpu", "memory"}

"""A policy as it is written. The JSON Schema, the reference and the CRD are generated from this."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from webhook.policy import values
from webhook.policy.pod_models import LabelSelector, NodeAffinity, Selective, Taint, Toleration
from webhook.policy.validation import Model
from webhook.policy.values import any_case
from webhook.providers import DEFAULT_PROVIDER, PROVIDERS

DaemonSetHandling = Literal["Warn", "Patch", "Ignore"]
Track = Literal["Boot", "Readiness"]
When = Literal["Always", "Overflow"]
OnConflict = Literal["Deny", "Skip"]


class NodeLabel(Model):
    key: values.LabelKey = Field(description="The label's key.")
    value: values.LabelValue = Field(description="The label's value.")


class VirtualNode(Model):
    provider: values.ProviderName = Field(
        DEFAULT_PROVIDER, description="Zun brings defaults and compatibility checks. Generic has neither."
    )
    node_label: NodeLabel | None = Field(
        None, description="The label that routed pods require. For Zun, type=virtual-kubelet unless given."
    )
    node_names: list[values.NodeName] | None = Field(
        None, description="Recognises pods that set nodeName. For Zun, [virtual-kubelet] unless given."
    )
    taints: list[Taint] | None = Field(
        None,
        description="Routed pods get tolerations for these. "
        "For Zun, virtual-kubelet.io/provider=openstack:NoSchedule unless given.",
    )
    checks: dict[values.CheckId, values.CheckLevel | None] = Field(
        {}, description="Sets a compatibility check to Deny, Warn or Ignore."
    )
    daemon_sets: Annotated[DaemonSetHandling, any_case(DaemonSetHandling)] = Field(
        "Warn", description="What to do with a DaemonSet that would get a pod on this node."
    )
    allow_daemon_sets: list[values.DaemonSetGlob] = Field(
        [], description="Globs of namespace/name, for DaemonSets that may run here."
    )
    max_overflow_pods: int | None = Field(
        None, ge=0, description="The most pods that may have overflowed here at once. No cap unless given."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        provider = PROVIDERS[self.provider]
        if provider.node_label is None and self.node_label is None:
            raise ValueError(f"the provider {provider.name} needs a nodeLabel")
        if unknown := [check for check in self.checks if check not in provider.checks]:
            lacks = f"no check {unknown[0]}" if provider.checks else "no checks"
            raise ValueError(f"the provider {provider.name} has {lacks}")
        return self


class DaemonSetReference(Model):
    namespace: values.NamespaceName = Field(description="The DaemonSet's namespace.")
    name: values.ObjectName = Field(description="The DaemonSet's name.")


class NodeInit(Model):
    daemon_set: DaemonSetReference = Field(description="The DaemonSet whose pod prepares each node.")
    track: Annotated[Track, any_case(Track)] = Field(
        "Boot",
        description="Boot: done from its pod's first Ready until the node reboots. "
        "Readiness: done only while its pod is Ready.",
    )
    startup_taint: values.LabelKey | None = Field(
        None, description="The key of a NoSchedule taint that new nodes have, and lose when the init is done."
    )


class UnstableNodes(Model):
    flaps: int = Field(3, ge=1, le=100, description="How often a node must stop being Ready to be marked.")
    within: values.Duration = Field("15m", validate_default=True, description="The time to count flaps in.")
    clear_after: values.Duration = Field(
        "30m", validate_default=True, description="How long a marked node must stay Ready to lose the mark."
    )
    max_share: values.Percentage = Field(
        "50%", validate_default=True, description="The largest share of the nodes that may be marked."
    )


class TeamMatcher(Selective):
    pod_selector: LabelSelector | None = Field(None, description="Matches the pod's labels.")
    service_accounts: list[values.NameGlob] | None = Field(None, description="Globs of the service account.")
    owner_kinds: list[values.OwnerKind] | None = Field(
        None,
        description="Kinds of the pod's controller. Deployment and Rollout cover their ReplicaSets; "
        "None is a bare pod.",
    )
    images: list[values.Glob] | None = Field(
        None, description="Globs of the image of any container, init containers included, as it is written."
    )
    requests: list[values.LabelKey] | None = Field(
        None, description="Resources of which the pod or a container requests or limits more than 0."
    )


class Matcher(TeamMatcher):
    namespaces: list[values.NameGlob] | None = Field(None, description="Globs of the pod's namespace.")
    namespace_selector: LabelSelector | None = Field(None, description="Matches the namespace's labels.")


Matchers = Annotated[
    list[Matcher],
    BeforeValidator(
        lambda value: value if isinstance(value, list) else [value],
        json_schema_input_type=Matcher | list[Matcher],
    ),
]


class Route(Model):
    to: values.VirtualNodeName = Field(description="A name under virtualNodes.")
    when: Annotated[When, any_case(When)] = Field(
        "Always", description="Always: the pod must run there. Overflow: it may, once no real node has room."
    )
    after: values.Duration = Field(
        "30s", validate_default=True, description="For Overflow: how long the pod must be unschedulable."
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "after" in self.model_fields_set and self.when != "Overflow":
            raise ValueError('"after" needs "when: Overflow"; without it the pod would be routed at once')
        return self


class BaseRule(Model):
    """What the cluster's rules and the teams' have in common."""

    name: values.RuleName = Field(description="Names the rule in messages, metrics and the pod's annotation.")
    mode: values.AnyCaseMode = Field("Enforce", description="Audit only reports what the rule would do.")
    on_conflict: Annotated[OnConflict, any_case(OnConflict)] = Field(
        "Deny", description="If the rule would leave the pod no node: deny the pod, or skip the whole rule."
    )
    tolerations: list[Toleration] = Field([], description="Each is appended unless the pod's own cover it.")
    exclude_hosts: list[values.Host] = Field([], description="Values of kubernetes.io/hostname to keep off.")
    node_selector: dict[values.LabelKey, values.RuleValue] = Field(
        {}, description="Labels that the node must have. A value may be $(namespace)."
    )
    node_affinity: NodeAffinity | None = Field(None, description="Required and preferred terms, as in a pod.")
    require_node_init: list[values.NodeInitName] = Field(
        [], description="Names under nodeInit that must be done on the node."
    )
    avoid_unstable_nodes: bool = Field(False, description="Keeps the pod off nodes that are marked unstable.")


class Rule(BaseRule):
    match: Matchers = Field(description="One matcher, or a list of which one must hold; {} is every pod.")
    except_: Matchers = Field([], alias="except", description="Pods to leave out, written like match.")
    route: Route | None = Field(None, description="Sends the pod to a virtual node.")
    exclude_nodes: list[values.NameGlob] = Field(
        [], description="Names or globs of nodes to keep off. The controller labels them."
    )


class Policy(Model):
    api_version: Literal["pod-usher.io/v1"] = Field("pod-usher.io/v1", description="The policy's format.")
    kind: Annotated[Literal["Policy"], any_case(Literal["Policy"])] = Field("Policy", description="Its kind.")
    mode: values.AnyCaseMode = Field(
        "Enforce", description="Audit or Disabled holds for every rule and guard."
    )
    virtual_nodes: dict[values.Name, VirtualNode | None] = Field(
        {}, description="The virtual nodes that rules route to and that Usher guards, by a name of your own."
    )
    node_init: dict[values.Name, NodeInit] = Field(
        {}, description="DaemonSets that must finish on a node before pods run there, by a name of your own."
    )
    unstable_nodes: UnstableNodes | None = Field(None, description="When a node counts as unstable.")
    rules: list[Rule] = Field([], description="Every rule that matches applies, in this order.")

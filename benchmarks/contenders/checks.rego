# Usher's checks for Zun at their default levels, all but node-labels.
package zun

spec := input.request.object.spec

containers := spec.containers

deny contains "[limits] any limit crashes the Zun provider" if count(containers[_].resources.limits) > 0

deny contains "[init-containers] Zun never runs them" if count(spec.initContainers) > 0

deny contains "[restart-policy] Zun ignores it" if spec.restartPolicy in {"Never", "OnFailure"}

deny contains "[volumes] Zun attaches no devices" if containers[_].volumeDevices

deny contains sprintf("[volumes] Zun does not mount %s", [volume.name]) if {
	some volume in mounted
	not volume.emptyDir
}

mounted contains volume if {
	mount := containers[_].volumeMounts[_]
	mount.mountPath != "/var/run/secrets/kubernetes.io/serviceaccount"
	some volume in spec.volumes
	volume.name == mount.name
}

contexts contains spec.securityContext

contexts contains containers[_].securityContext

deny contains "[security-context] Zun runs the image as it is" if {
	some context in contexts
	some field, value in context
	restricts(field, value)
}

restricts("allowPrivilegeEscalation", false)

restricts("capabilities", value) if value.drop

restricts(field, value) if {
	field in {"seccompProfile", "appArmorProfile"}
	value.type != "Unconfined"
}

restricts(field, value) if {
	field in {"runAsUser", "runAsGroup", "runAsNonRoot", "readOnlyRootFilesystem", "seLinuxOptions"}
	not value in {0, false}
}

deny contains "[security-context] Zun uses its own runtime" if spec.runtimeClassName

deny contains "[host-access] Zun shares no namespace" if {
	some field in ["hostNetwork", "hostPID", "hostIPC", "shareProcessNamespace"]
	spec[field]
}

deny contains "[host-access] Zun opens no host port" if containers[_].ports[_].hostPort

deny contains "[host-access] Zun grants no privileges" if contexts[_].privileged

deny contains "[host-access] Zun grants no capabilities" if contexts[_].capabilities.add

deny contains "[status-env] the provider cannot resolve status fields" if {
	startswith(containers[_].env[_].valueFrom.fieldRef.fieldPath, "status.")
}

# The command and args that hold a $, each with its container.
texts_with_dollar contains [container, text] if {
	some container in containers
	some field in ["command", "args"]
	text := concat("\n", container[field])
	contains(text, "$")
}

deny contains sprintf("[command-variables] Zun does not expand %s", [found[0]]) if {
	some [container, text] in texts_with_dollar
	some found in regex.find_all_string_submatch_n(`\$\$|\$\(([^)\n]{1,253})\)`, text, -1)
	is_expanded(found[1], container)
}

# The escape $$ has no name.
is_expanded("", _)

is_expanded("KUBERNETES_PORT", _)

is_expanded(name, container) if container.env[_].name == name

is_expanded(name, _) if {
	true in {spec.enableServiceLinks, startswith(name, "KUBERNETES_")}
	regex.match(`^[A-Z][A-Z0-9_]*_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_[0-9]+_(TCP|UDP|SCTP)\w*)$`, name)
}

deny contains sprintf("[extended-resources] the Zun node has no %s", [name]) if {
	some name, _ in containers[_].resources.requests
	not name in {"cpu", "memory"}
}

deny contains "[names] Zun rejects this image name" if count(containers[_].image) > 255

deny contains "[names] the name is too long for Zun" if {
	count(input.request.namespace) + count(input.request.object.metadata.name) > 235
}

deny contains "[names] Zun rejects this image name" if {
	some container in containers
	not regex.match(`[a-zA-Z0-9][a-zA-Z0-9_.-]`, container.image)
}

deny contains "[names] Zun rejects capitals in a repository's name" if {
	image := containers[_].image
	image != lower(image)
	repository := split(regex.replace(image, `^[^/]*[.:][^/]*/|@.*`, ""), ":")[0]
	repository != lower(repository)
}

deny contains "[names] Zun stores at most 255 characters" if count(containers[_].workingDir) > 255

deny contains "[names] Zun stores at most 64 KB of a command" if {
	some container in containers
	words := array.concat(object.get(container, "command", []), object.get(container, "args", []))
	count(json.marshal(words)) > 65535
}

# Without a cluster no Service is known, so only the API server's own variables count, as for Usher.
deny contains "[names] Zun stores at most 64 KB of variables" if {
	some container in containers
	count(json.marshal({variable.name: variable.value | some variable in container.env})) > 65185
}

ending := regex.find_all_string_submatch_n(`\.([a-z0-9]+)$`, input.request.object.metadata.name, 1)[0][1]

file_endings := {
	"a", "ai", "au", "avi", "bat", "bin", "bmp", "c", "com", "css", "csv", "dll", "doc", "dot", "eml", "eps",
	"exe", "gif", "h", "htm", "html", "ico", "jpeg", "jpg", "js", "json", "man", "me", "mjs", "mov", "mp3",
	"mp4", "mpeg", "ms", "nc", "o", "obj", "org", "pdf", "pl", "png", "ppt", "ps", "py", "pyc", "rdf", "sh",
	"so", "src", "svg", "tar", "tcl", "tex", "tif", "tiff", "tsv", "txt", "wasm", "wav", "webm", "wsdl",
	"xls", "xml", "xsl", "zip",
}

deny contains "[names] Zun looks the capsule up without its file ending" if ending in file_endings

warn contains "[other] Zun may take this for a file ending" if {
	ending
	not ending in file_endings
}

warn contains "[command] Zun runs the image's ENTRYPOINT before it" if containers[_].command

warn contains "[probes] Zun runs no probes" if {
	some field in ["livenessProbe", "readinessProbe", "startupProbe"]
	containers[_][field]
}

warn contains "[requests] Zun reserves nothing" if containers[_].resources.requests

warn contains "[pull-secrets] Zun drops them" if spec.imagePullSecrets

warn contains "[image] Zun pulls the tag, not the digest" if contains(containers[_].image, "@")

warn contains "[image] Zun pulls anyway" if containers[_].imagePullPolicy == "Never"

warn contains "[env] Zun stores the Secret's value in clear" if containers[_].env[_].valueFrom.secretKeyRef

warn contains "[env] Zun stores the Secret's value in clear" if containers[_].envFrom[_].secretRef

warn contains "[empty-dir] Zun drops it" if mounted[_].emptyDir

warn contains "[dns] Zun sets up no cluster DNS" if spec.dnsPolicy != "ClusterFirst"

warn contains "[dns] Zun sets up no cluster DNS" if {
	some field in ["dnsConfig", "hostAliases", "hostname", "subdomain"]
	spec[field]
}

warn contains "[lifecycle] Zun runs no hooks" if containers[_].lifecycle

warn contains "[lifecycle] Zun ignores the grace period" if spec.terminationGracePeriodSeconds != 30

warn contains "[service-account] Zun mounts no token" if spec.serviceAccountName != "default"

warn contains "[other] Zun gives no terminal" if containers[_].tty

warn contains "[other] Zun adds no groups" if spec.securityContext.fsGroup

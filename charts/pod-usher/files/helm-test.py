"""Offers the API server a broken policy as a dry run. Only a working Usher refuses it.

That covers the registration, the CA bundle, the Service and any firewall, whatever the real policy says.
"""

import http.client
import json
import os
import ssl
import sys
import time
from pathlib import Path

account = Path("/var/run/secrets/kubernetes.io/serviceaccount")
tls = ssl.create_default_context(cafile=account / "ca.crt")
tls.verify_flags &= ~ssl.VERIFY_X509_STRICT  # The CAs of older managed clusters fail it.
path = f"/api/v1/namespaces/{(account / 'namespace').read_text()}/configmaps?dryRun=All"
headers = {"Authorization": f"Bearer {(account / 'token').read_text()}", "Content-Type": "application/json"}
broken = {
    "metadata": {"generateName": "helm-test-", "labels": {"pod-usher.io/policy": "true"}},
    "data": {"policy.yaml": "rules: 1"},
}

deadline = time.monotonic() + 30  # A new Service takes a moment to be routed.
while time.monotonic() < deadline:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ["KUBERNETES_SERVICE_PORT"])
    connection = http.client.HTTPSConnection(host, port, context=tls, timeout=60)
    connection.request("POST", path, json.dumps(broken), headers)
    answer = json.load(connection.getresponse()).get("message", "it admitted a broken policy")
    if 'pod-usher.io" denied the request' in answer:
        print("The API server reaches Usher and trusts its certificate.")
        sys.exit()
    time.sleep(1)
sys.exit(f"The API server does not reach Usher: {answer}. Run `usher doctor`.")

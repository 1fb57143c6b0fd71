# Chart values: you issue the certificate. Add `--set-file certificates.caBundle=ca.crt`.
certificates:
  mode: secret
  secretName: usher-own-tls

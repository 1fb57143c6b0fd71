# Chart values: cert-manager issues the certificate and its CA injector sets caBundle.
certificates:
  mode: certManager
  # The issuer must fill ca.crt, as a CA issuer does. Without issuerRef the chart asks for a CA of its own.
  issuerRef:
    kind: ClusterIssuer
    name: internal-ca

"""Kubernetes' own semantics: selectors, terms, tolerations. Pure."""

# In place of checks.rego, for an OPA that only routes.
package zun

deny := set()

warn := set()

"""`make generate`: writes every file that is made from the models or from values.yaml."""

from hack import generated

for file, content in generated().items():
    file.write_text(content)

"""Run this to write each job notebook's parameter cell from the job's class."""

import json

import nbformat

from neurobench.jobs.parameters import NOTEBOOKS, SECTIONS, ConfigJob, job_class

JOBS = sorted(file.name.removesuffix(".ipynb") for file in NOTEBOOKS.iterdir() if file.name.endswith(".ipynb"))


def parameter_cell(name):
    job = job_class(name)
    declared = [key for cls in job.__mro__ for key in vars(cls).get("__annotations__", {})]
    lines = ["from types import SimpleNamespace", ""]
    for key in sorted(job.model_fields, key=declared.index):
        field = job.model_fields[key]
        default = ",".join(field.default) if isinstance(field.default, list) else field.default
        value = json.dumps(default) if isinstance(default, str) else repr(default)
        lines.append(f"{key} = {value}  # {field.description}")
    for section in SECTIONS if issubclass(job, ConfigJob) else ["data"]:
        lines.append(f"{section} = SimpleNamespace()  # takes `-p {section}.KEY VALUE`")
    return "\n".join(lines)


def read(name):
    """A job's notebook, and its parameter cell."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", nbformat.NO_CONVERT)
    return notebook, next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))


if __name__ == "__main__":
    for name in JOBS:
        notebook, cell = read(name)
        cell.source = parameter_cell(name)
        nbformat.write(notebook, NOTEBOOKS / f"{name}.ipynb")

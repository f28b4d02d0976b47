"""Finds ms-swift's modules, whose paths differ between versions 4 and 3."""

from types import ModuleType

from trainfeed.runtime import packages

MODULE_PATHS = {  # in version 4, then in version 3
    "template": ("swift.template.base", "swift.llm.template.base"),
    "templates": ("swift.template", "swift.llm.template"),
    "qwen_templates": ("swift.template.templates.qwen", "swift.llm.template.template.qwen"),
    "vision": ("swift.template.vision_utils", "swift.llm.template.vision_utils"),
    "preprocessor": ("swift.dataset.preprocessor.core", "swift.llm.dataset.preprocessor.core"),
    "dataset_loader": ("swift.dataset.loader", "swift.llm.dataset.loader"),
    "dataset_utils": ("swift.dataset.utils", "swift.llm.dataset.utils"),
    "cached_datasets": ("swift.pipelines.utils", "swift.llm.infer.utils"),
    "sft": ("swift.pipelines.train.sft", "swift.llm.train.sft"),
    "rlhf": ("swift.pipelines.train.rlhf", "swift.llm.train.rlhf"),
    "pipeline": ("swift.pipelines.base", "swift.llm.base"),
    "infer": ("swift.pipelines.infer.infer", "swift.llm.infer.infer"),
    "deploy": ("swift.pipelines.infer.deploy", "swift.llm.infer.deploy"),
    "merge_lora": ("swift.pipelines.export.merge_lora", "swift.llm.export.merge_lora"),
    "utils": ("swift.utils",),
    "shard": ("swift.dataloader.shard", "swift.llm.data_loader"),
    "trainer_mixin": ("swift.trainers.mixin",),
}


def swift_module(name: str) -> ModuleType:
    """Import and return the module with this short name, from the installed version of ms-swift."""
    return packages.module(*MODULE_PATHS[name])


def is_version_3() -> bool:
    """Return whether the installed ms-swift is version 3."""
    return str(packages.version_of("swift")).startswith("3.")


def template_class(name: str) -> type:
    """Return the class of the template with this name."""
    found: type = swift_module("templates").TEMPLATE_MAPPING[name].template_cls
    return found

"""A hook for MkDocs. Pages keep their paths from the repository's root, so one link works in both places."""

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> Files:
    def from_root(path: str) -> File:
        return File(path, f"{config.docs_dir}/..", config.site_dir, config.use_directory_urls)

    own = [each for each in files if each.src_dir == config.docs_dir]
    pages = [f"docs/{each.src_uri}" for each in own if each.inclusion.is_included()]
    theme = [each for each in files if each not in own]
    return Files([*map(from_root, ["README.md", "CONTRIBUTING.md", *pages]), *theme])

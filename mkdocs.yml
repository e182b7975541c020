site_name: Surefoot
site_description: Idempotency keys, rate limits and one REST contract for FastAPI.
# Links name the .html files, so that site/index.html works without a server.
use_directory_urls: false
exclude_docs: requirements.txt

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Begin:
      - howto/setup.md
      - howto/adopting.md
      - howto/choosing.md
      - howto/recipes.md
  - Make work safe to retry:
      - howto/idempotency.md
      - howto/outside-effects.md
      - howto/steps.md
      - howto/events.md
      - howto/webhooks.md
      - howto/messages.md
      - howto/clients.md
  - Work in the background:
      - howto/operations.md
      - howto/children.md
      - howto/schedules.md
  - Limit callers:
      - howto/rate-limits.md
      - howto/quotas.md
      - howto/logins.md
  - Shape an API:
      - howto/errors.md
      - howto/collections.md
      - howto/updates.md
  - Ship it:
      - howto/testing.md
      - howto/openapi.md
      - howto/deployment.md
      - howto/console.md
      - howto/runbooks.md
  - Understand it:
      - explanation/guarantees.md
      - explanation/architecture.md
      - explanation/performance.md
      - glossary.md
  - Reference:
      - reference/keys.md
      - reference/operations.md
      - reference/steps.md
      - reference/rate-limits.md
      - reference/http.md
      - reference/lists.md
      - reference/clients.md
      - reference/openapi.md
      - reference/deployment.md
      - reference/options.md
      - reference/settings.md
      - reference/codes.md
      - reference/telemetry.md
      - reference/cli.md
  - Python API:
      - api/surefoot.md
      - api/client.md
      - api/testing.md

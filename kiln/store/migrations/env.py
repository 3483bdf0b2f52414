"""Alembic's entry point. `kiln.store.database` hands it a connection that holds the migration lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()

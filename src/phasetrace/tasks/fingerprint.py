from phasetrace.tasks.stored_tasks import describe_task as describe_task  # TEMP

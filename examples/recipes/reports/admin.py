from django.contrib import admin

from cronroute import InvalidCron, describe_cron

from .models import Report


@admin.register(Report)
class ReportAdmin(admin.ModelAdmin):
    list_display = ("name", "schedule", "when")

    @admin.display(description="Runs")
    def when(self, report):
        try:
            return describe_cron(report.schedule)
        except InvalidCron as error:  # save() runs no validators
            return str(error)

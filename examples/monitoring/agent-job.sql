-- A SQL Server Agent job that loads every five minutes, on Windows. It has not been run on a real server.
-- The steps run as the Agent's account; add @proxy_name to use another.
USE msdb;

EXEC dbo.sp_add_job @job_name = N'nightload: shop';

-- Any exit code but 0 fails a step, and the job's history keeps the cause and the remedy.
EXEC dbo.sp_add_jobstep
    @job_name = N'nightload: shop',
    @step_name = N'Load',
    @subsystem = N'CmdExec',
    @command = N'C:\nightload\nightload.exe run -c C:\nightload\shop.toml',
    @retry_attempts = 2,
    @retry_interval = 1,
    @on_success_action = 3; -- go on to the next step

EXEC dbo.sp_add_jobstep
    @job_name = N'nightload: shop',
    @step_name = N'Check the lag',
    @subsystem = N'CmdExec',
    @command = N'C:\nightload\nightload.exe status -c C:\nightload\shop.toml --max-lag 15m';

EXEC dbo.sp_add_jobschedule
    @job_name = N'nightload: shop',
    @name = N'Every five minutes',
    @freq_type = 4, -- daily
    @freq_interval = 1,
    @freq_subday_type = 4, -- minutes
    @freq_subday_interval = 5;

EXEC dbo.sp_add_jobserver @job_name = N'nightload: shop';

//! `nightload service`: `run` as a Windows service.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nightload_core::cancellation::request_cancellation;
use nightload_core::{Error, Result};
use windows_service::service::{
    ServiceControl, ServiceControlAccept, ServiceExitCode, ServiceState, ServiceStatus, ServiceType,
};
use windows_service::service_control_handler::{self, ServiceControlHandlerResult};
use windows_service::service_dispatcher;

use super::{CommandStatus, GlobalOptions, run};

/// Windows ignores the name of a service that has a process of its own.
const SERVICE_NAME: &str = "nightload";

/// The service's entry point takes no closure.
static ARGUMENTS: Mutex<Option<(GlobalOptions, run::Args)>> = Mutex::new(None);

pub fn run(options: &GlobalOptions, args: run::Args) -> Result<CommandStatus> {
    *ARGUMENTS.lock().unwrap_or_else(PoisonError::into_inner) = Some((options.clone(), args));
    service_dispatcher::start(SERVICE_NAME, enter_service).map_err(|error| {
        Error::setup(format!("cannot start as a service: {error}"), "start it with sc.exe, or use `nightload run`")
    })?;
    Ok(CommandStatus::Success)
}

extern "system" fn enter_service(_argument_count: u32, _arguments: *mut *mut u16) {
    let Some((options, args)) = ARGUMENTS.lock().unwrap_or_else(PoisonError::into_inner).take() else { return };
    if let Err(error) = run_service(&options, args) {
        log::error!("cannot report to the service control manager: {error}");
    }
}

fn run_service(options: &GlobalOptions, args: run::Args) -> windows_service::Result<()> {
    let status_handle = service_control_handler::register(SERVICE_NAME, |control| match control {
        ServiceControl::Stop | ServiceControl::Shutdown => {
            request_cancellation();
            ServiceControlHandlerResult::NoError
        }
        ServiceControl::Interrogate => ServiceControlHandlerResult::NoError,
        _ => ServiceControlHandlerResult::NotImplemented,
    })?;
    let running = ServiceStatus {
        service_type: ServiceType::OWN_PROCESS,
        current_state: ServiceState::Running,
        controls_accepted: ServiceControlAccept::STOP | ServiceControlAccept::SHUTDOWN,
        exit_code: ServiceExitCode::NO_ERROR,
        checkpoint: 0,
        wait_hint: Duration::ZERO,
        process_id: None,
    };
    status_handle.set_service_status(running.clone())?;
    let exit_code = match run::run(options, args) {
        Ok(_) => ServiceExitCode::NO_ERROR,
        Err(error) => {
            log::error!("{error}");
            ServiceExitCode::ServiceSpecific(error.exit_code().into())
        }
    };
    let controls_accepted = ServiceControlAccept::empty();
    status_handle.set_service_status(ServiceStatus {
        current_state: ServiceState::Stopped,
        controls_accepted,
        exit_code,
        ..running
    })
}

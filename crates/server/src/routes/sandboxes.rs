//! The routes of a sandbox's life.

use axum::Json;
use axum::http::StatusCode;
use sandbox_driver_api::{
    ContainerOptions, DeleteOptions, Deleted, Error, Exit, GcOptions, KillOptions, LabelOptions,
    Leftover, ListOptions, PauseOptions, RecoverOptions, RenewOptions, ReplaceOptions,
    SandboxDriverExt, SandboxSpec, StartOptions, Stats, Status, StopOptions, SupervisorOptions,
    VolumeInfo,
};
use sandbox_driver_wire::{BackoffRequest, Expiry};
use serde::Deserialize;

use super::table::Table;
use crate::call::Call;
use crate::extract::{Body, Name, Query};
use crate::failure::Reply;
use crate::operation::Operation;

/// Adds routes that take a call's options and give the status.
macro_rules! changes {
    ($table:ident; $($word:literal => $method:ident($options:ty), $summary:literal;)+) => {$(
        async fn $method(call: Call, Name(name): Name, Body(options): Body<$options>) -> Reply<Json<Status>> {
            Ok(Json(call.caller.show(call.driver().$method(&name, options).await?)))
        }
        let operation = Operation::new(concat!("POST ~/", $word), $word, $summary);
        $table.add(operation.may_take::<$options>().gives::<Status>(), $method);
    )+};
}

pub(super) fn add(table: &mut Table) {
    let operation = Operation::new("GET /v1/sandboxes", "list", "Every sandbox's status");
    table.add(operation.query::<ListOptions>().gives::<Vec<Status>>(), list);
    let operation = Operation::new("POST /v1/sandboxes", "create", "Make a sandbox")
        .optional::<bool>("start", "Also start it. If it cannot start, it is deleted again.");
    table.add(operation.takes::<SandboxSpec>().gives::<Status>().status(201), create);
    table.add(Operation::new("GET ~", "status", "A sandbox's status").gives::<Status>(), status);
    let operation = Operation::new("PUT ~", "replace", "Move to new containers, or roll back");
    table
        .add(operation.query::<ReplaceOptions>().takes::<SandboxSpec>().gives::<Status>(), replace);
    let operation = Operation::new("DELETE ~", "delete", "End and remove a sandbox, if it exists");
    table.add(operation.query::<DeleteOptions>().gives::<Option<Deleted>>(), delete);

    changes! { table;
        "start" => start_with(StartOptions), "Start the next run";
        "stop" => stop(StopOptions), "End the run: the stop signal, then SIGKILL";
        "restart" => restart(StopOptions), "Stop, and start the next run";
        "kill" => kill(KillOptions), "Send a signal";
        "pause" => pause_with(PauseOptions), "Freeze the workloads";
        "resume" => resume_with(PauseOptions), "Thaw the workloads";
        "recover" => recover(RecoverOptions), "Bring it to running from any phase";
        "renew" => renew(RenewOptions), "Set its deadline";
    }
    let operation = Operation::new("POST ~/label", "label", "Set and remove labels");
    table.add(operation.may_take::<LabelOptions>().gives::<Status>(), label);

    let operation = Operation::new("GET ~/history", "history", "How each run ended");
    table.add(operation.gives::<Vec<Exit>>(), history);
    let operation = Operation::new("GET ~/spec", "spec", "The spec that it runs, with its secrets");
    table.add(operation.gives::<SandboxSpec>(), spec);
    let operation = Operation::new("GET ~/stats", "stats", "What its live workloads use");
    table.add(operation.query::<ContainerOptions>().gives::<Stats>(), stats);
    let operation = Operation::new("GET /v1/volumes/{name}", "inspect_volume", "A named volume");
    table.add(operation.gives::<Option<VolumeInfo>>(), volume);

    let operation = Operation::new("POST ~/finish", "finish", "Finish an abandoned operation");
    table.add(operation.may_take::<SupervisorOptions>(), finish);
    let operation = Operation::new("POST ~/backoff", "set_backoff", "Store a supervisor's backoff");
    table.add(operation.takes::<BackoffRequest>().gives::<Status>(), set_backoff);
    let operation = Operation::new("POST ~/expire", "expire", "Carry out an expiry that is due");
    table.add(operation.may_take::<SupervisorOptions>().gives::<Expiry>(), expire);
    let operation = Operation::new("POST /v1/gc", "gc", "Remove what interrupted operations left");
    table.add(operation.may_take::<GcOptions>().gives::<Vec<Leftover>>(), gc);
    let operation =
        Operation::new("POST /v1/adopt", "adopt", "Rebuild lost records from containers");
    table.add(operation.may_take::<AdoptOptions>().gives::<Vec<Status>>(), adopt);
}

async fn list(call: Call, query: Query) -> Reply<Json<Vec<Status>>> {
    let all = call.driver().list_with(query.options()?).await?.into_iter();
    let own = all.filter(|status| call.caller.sees(&status.name));
    Ok(Json(own.map(|status| call.caller.show(status)).collect()))
}

async fn create(
    call: Call,
    mut query: Query,
    Body(spec): Body<SandboxSpec>,
) -> Reply<(StatusCode, Json<Status>)> {
    let start = query.take("start")?.unwrap_or(false);
    let (driver, spec) = (call.driver(), call.accept(spec).await?);
    let status = if start { driver.run(spec).await? } else { driver.create(spec).await? };
    Ok((StatusCode::CREATED, Json(call.caller.show(status))))
}

async fn status(call: Call, Name(name): Name) -> Reply<Json<Status>> {
    Ok(Json(call.caller.show(call.driver().status(&name).await?)))
}

async fn replace(
    call: Call,
    Name(name): Name,
    query: Query,
    Body(spec): Body<SandboxSpec>,
) -> Reply<Json<Status>> {
    let (options, spec) = (query.options()?, call.accept(spec).await?);
    if spec.name != name {
        return Err(
            Error::invalid(format!("the spec is for {}, and not this sandbox", spec.name)).into()
        );
    }
    Ok(Json(call.caller.show(call.driver().replace(spec, options).await?)))
}

async fn delete(call: Call, Name(name): Name, query: Query) -> Reply<Json<Option<Deleted>>> {
    let deleted = call.driver().delete(&name, query.options()?).await?;
    Ok(Json(deleted.map(|deleted| call.caller.show(deleted))))
}

async fn label(
    call: Call,
    Name(name): Name,
    Body(options): Body<LabelOptions>,
) -> Reply<Json<Status>> {
    call.policy().check_labels(options.set.keys())?;
    Ok(Json(call.caller.show(call.driver().label(&name, options).await?)))
}

async fn history(call: Call, Name(name): Name) -> Reply<Json<Vec<Exit>>> {
    Ok(Json(call.driver().history(&name).await?))
}

async fn spec(call: Call, Name(name): Name) -> Reply<Json<SandboxSpec>> {
    Ok(Json(call.caller.show(call.driver().spec(&name).await?)))
}

async fn stats(call: Call, Name(name): Name, query: Query) -> Reply<Json<Stats>> {
    Ok(Json(call.driver().stats(&name, query.options()?).await?))
}

async fn volume(call: Call, Name(name): Name) -> Reply<Json<Option<VolumeInfo>>> {
    Ok(Json(call.driver().inspect_volume(&name).await?.map(|found| call.caller.show(found))))
}

async fn finish(
    call: Call,
    Name(name): Name,
    Body(options): Body<SupervisorOptions>,
) -> Reply<StatusCode> {
    call.driver().finish_with(&name, options).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn set_backoff(
    call: Call,
    Name(name): Name,
    Body(request): Body<BackoffRequest>,
) -> Reply<Json<Status>> {
    let mut options = SupervisorOptions::default();
    options.if_id = request.if_id;
    let status = call.driver().set_backoff_with(&name, request.revision, request.backoff, options);
    Ok(Json(call.caller.show(status.await?)))
}

async fn expire(
    call: Call,
    Name(name): Name,
    Body(options): Body<SupervisorOptions>,
) -> Reply<Json<Expiry>> {
    let left = call.driver().expire(&name, options).await?;
    Ok(Json(Expiry { seconds_left: left.map(|left| left.as_secs_f64()) }))
}

async fn gc(call: Call, Body(options): Body<GcOptions>) -> Reply<Json<Vec<Leftover>>> {
    call.caller.require_operator("gc")?;
    Ok(Json(call.driver().gc(options).await?))
}

/// Options of `adopt`. There are none.
#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
struct AdoptOptions {}

async fn adopt(call: Call, _: Body<AdoptOptions>) -> Reply<Json<Vec<Status>>> {
    call.caller.require_operator("adopt")?;
    Ok(Json(call.driver().adopt().await?))
}

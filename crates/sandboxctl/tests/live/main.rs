//! `sandboxctl` as a user runs it, on the three real runtimes.

mod crashes;
mod ctl;
mod session;
mod spec;
mod traces;

fn main() -> std::process::ExitCode {
    sandbox_driver_testbed::run_live_tests(&[
        ("a_watch_tells_the_truth_while_others_act", |bed| {
            Box::pin(session::watch_while_others_act(bed))
        }),
        ("bad_input_is_named_and_leaves_nothing", |bed| Box::pin(session::bad_input(bed))),
        ("a_full_disk_stops_no_sandbox", |bed| Box::pin(session::full_disk(bed))),
        ("a_supervisor_restarts_and_serves_metrics", |bed| Box::pin(session::supervise(bed))),
        ("every_spec_field_has_its_effect_inside", |bed| Box::pin(spec::fields(bed))),
        ("the_images_own_config_applies", |bed| Box::pin(spec::image_config(bed))),
        ("an_interrupted_suite_leaves_no_trace", |bed| Box::pin(traces::interrupted_suite(bed))),
        ("sigkills_of_the_driver_lose_nothing", |bed| Box::pin(crashes::sigkills(bed))),
    ])
}

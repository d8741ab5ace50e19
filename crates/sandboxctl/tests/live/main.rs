//! `sandboxctl` as a user runs it, on the three real runtimes.

mod archives;
mod crashes;
mod ctl;
mod descriptors;
mod doctor;
mod existing;
mod images;
mod interruptions;
mod memory;
mod obstacles;
mod remaking;
#[path = "../common/schemas.rs"]
mod schemas;
mod session;
mod setups;
mod spec;
mod stale;
mod streams;
mod terminal;
mod traces;
mod trees;
mod volumes;
mod witness;
mod wrapped;

fn main() -> std::process::ExitCode {
    sandbox_driver_testbed::run_live_tests(&[
        ("a_watch_tells_the_truth_while_others_act", |bed| {
            Box::pin(session::watch_while_others_act(bed))
        }),
        ("bad_input_is_named_and_leaves_nothing", |bed| Box::pin(session::bad_input(bed))),
        ("a_stale_id_changes_nothing", |bed| Box::pin(stale::ids(bed))),
        ("a_full_disk_stops_no_sandbox", |bed| Box::pin(session::full_disk(bed))),
        ("a_supervisor_restarts_and_serves_metrics", |bed| Box::pin(session::supervise(bed))),
        ("every_spec_field_has_its_effect_inside", |bed| Box::pin(spec::fields(bed))),
        ("the_images_own_config_applies", |bed| Box::pin(spec::image_config(bed))),
        ("run_flags_have_their_effect_inside", |bed| Box::pin(spec::flags(bed))),
        ("tables_show_addresses_and_ports", |bed| Box::pin(spec::ports(bed))),
        ("pulls_log_in_and_show_a_bar_only_on_a_terminal", |bed| Box::pin(images::pulls(bed))),
        ("exec_passes_bytes_and_codes_unchanged", |bed| Box::pin(streams::exec(bed))),
        ("exec_takes_its_command_along_when_it_ends", |bed| Box::pin(streams::exec_ends(bed))),
        ("a_terminal_is_raw_resized_and_restored", |bed| Box::pin(terminal::exec(bed))),
        ("logs_keep_the_streams_apart", |bed| Box::pin(streams::logs(bed))),
        ("a_torn_log_record_costs_no_other_line", |bed| Box::pin(streams::torn_log(bed))),
        ("cp_has_dockers_habits", |bed| Box::pin(streams::cp(bed))),
        ("cp_takes_archives_as_tar_writes_them", |bed| Box::pin(archives::copies(bed))),
        ("generated_trees_come_back_unchanged", |bed| Box::pin(trees::round_trips(bed))),
        ("load_takes_images_as_people_have_them", |bed| Box::pin(archives::loads(bed))),
        ("logins_are_read_as_docker_reads_them", |bed| Box::pin(images::logins(bed))),
        ("containerd::mirrors_and_nerdctls_networks_are_found", |bed| {
            Box::pin(images::containerds_settings(bed))
        }),
        ("containerd::an_id_is_found_in_a_long_list_of_images", |bed| {
            Box::pin(images::long_list(bed))
        }),
        ("an_images_volume_lasts_as_long_as_its_sandbox", |bed| Box::pin(volumes::of_images(bed))),
        ("docker::a_nameless_volume_is_reached_and_kept", |bed| Box::pin(volumes::nameless(bed))),
        ("podman::a_nameless_volume_is_reached_and_kept", |bed| Box::pin(volumes::nameless(bed))),
        ("a_wrapper_for_release_0_1_keeps_working", |bed| Box::pin(wrapped::keeps_working(bed))),
        ("containerd::a_volumes_data_leaves_a_container_of_release_0_1", |bed| {
            Box::pin(wrapped::data_is_moved(bed))
        }),
        ("a_gibibyte_streams_in_constant_memory", |bed| Box::pin(memory::streaming(bed))),
        ("the_doctor_and_detection_find_the_runtime", |bed| Box::pin(doctor::finds(bed))),
        ("an_interrupted_suite_leaves_no_trace", |bed| Box::pin(traces::interrupted_suite(bed))),
        ("the_safe_mode_touches_only_its_own", |bed| Box::pin(existing::safe_mode(bed))),
        ("few_descriptors_cost_only_the_witness", |bed| Box::pin(descriptors::too_few(bed))),
        ("sigkills_of_the_driver_lose_nothing", |bed| Box::pin(crashes::sigkills(bed))),
        ("a_whole_call_leaves_nothing", |bed| Box::pin(interruptions::whole_calls(bed))),
        ("a_killed_caller_leaves_nothing", |bed| Box::pin(interruptions::killed_callers(bed))),
        ("a_killed_exec_blocks_no_later_call", |bed| Box::pin(interruptions::killed_execs(bed))),
        ("gc_spares_a_create_in_flight", |bed| Box::pin(interruptions::gc_beside_create(bed))),
        ("files_outlast_each_death_of_the_monitor", |bed| Box::pin(remaking::lost_monitors(bed))),
        ("an_image_id_outlasts_its_tag", |bed| Box::pin(remaking::moved_tag(bed))),
        ("an_images_health_check_is_off", |bed| Box::pin(setups::health_check(bed))),
        ("an_unknown_default_runtime_is_noticed", |bed| Box::pin(setups::default_runtime(bed))),
        ("a_user_is_served_or_refused_at_once", |bed| Box::pin(setups::without_root(bed))),
        ("an_adopted_sandbox_keeps_its_files", |bed| Box::pin(obstacles::lost_files(bed))),
        ("a_missing_device_ends_nothing", |bed| Box::pin(obstacles::missing_device(bed))),
        ("hints_name_the_cause", |bed| Box::pin(obstacles::hints(bed))),
        ("a_stuck_removal_has_a_remedy", |bed| Box::pin(obstacles::stuck_removal(bed))),
        ("explain_names_who_killed_it", |bed| Box::pin(witness::sender(bed))),
        ("an_old_kernel_has_a_wait_status", |bed| Box::pin(witness::old_kernel(bed))),
        ("a_stopped_watcher_blames_no_oom_kill", |bed| Box::pin(witness::stopped_watcher(bed))),
    ])
}

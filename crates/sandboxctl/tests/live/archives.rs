//! Archives as the usual programs write them, for `cp` and for `load`.

use anyhow::{Result, ensure};
use sandbox_driver::ImageInfo;
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::{CustomImage, Testbed};

use crate::ctl::Ctl;

pub(crate) async fn copies(testbed: &Testbed) -> Result<()> {
    let (ctl, image) = (Ctl::new(testbed), testbed.realistic_image().await?.name);
    ctl.status(&format!("run --name web {image}")).await?;
    let sparse =
        "for at in $(seq 0 40); do echo $at | dd of=holes bs=64k seek=$((at * 2)) status=none; done
        truncate -s +1M holes
        for form in gnu 'posix --sparse-version=0.0' 'posix --sparse-version=0.1' posix; do
            tar -cS --format=$form holes | sandboxctl cp - web:/tmp
            sandboxctl exec -u root web sh -c 'cat /tmp/holes; rm /tmp/holes' | cmp - holes
        done; sandboxctl exec web ls /tmp";
    let compressed = "mkfifo pipe; for with in gzip zstd xz bzip2; do
            echo $with >$with; tar -c $with pipe | $with | sandboxctl cp - web:/tmp
        done; sandboxctl exec web sh -c 'cd /tmp; cat gzip zstd xz bzip2; stat -c %F pipe' | xargs";
    // A header that announces a name of 400 MiB, and then the name.
    let long_name = r#"touch $(printf %0200d 0); tar -c --format=gnu 0000* >long; head -c 512 long >header
        printf '%011o' $((400 << 20)) | dd of=header bs=1 seek=124 conv=notrunc status=none
        printf '        ' | dd of=header bs=1 seek=148 conv=notrunc status=none
        printf '%06o\0' $(od -An -v -tu1 header | xargs -n1 | awk '{ sum += $1 } END { print sum }') |
            dd of=header bs=1 seek=148 conv=notrunc status=none
        for command in 'cp - web:/tmp' 'load -'; do
            { cat header; head -c 400M /dev/zero; } | command time -qf %M -o peak sandboxctl $command 2>err || :
            grep -c 'limit of 4096 bytes' err; [ $(cat peak) -lt 100000 ]
        done"#;
    ctl.expect(&[
        (sparse, ""),
        (compressed, "gzip zstd xz bzip2 fifo"),
        ("tar -cP $PWD/gzip | sandboxctl cp - web:/opt; sandboxctl exec web cat /opt$PWD/gzip", "gzip"),
        (long_name, "1\n1"),
        ("sandboxctl cp xz web:/usr/lib; sandboxctl cp web:/lib/. content; ls content", "xz"),
        (
            "head -c 1M /dev/urandom >big; tar -c gzip big >whole
             head -c 500k whole | sandboxctl cp - web:/www 2>err || grep -c 'cut short' err; sandboxctl exec web ls /www",
            "1\nindex.html",
        ),
        ("sandboxctl cp gzip web:/lib; sandboxctl exec web sh -c 'readlink /lib; cat /usr/lib/gzip'", "usr/lib\ngzip"),
        (
            "sandboxctl exec web ln -s real /tmp/link; sandboxctl cp xz web:/tmp/link
             sandboxctl cp web:/tmp/link as-link; sandboxctl cp -L web:/tmp/link as-file; readlink as-link; cat as-file",
            "real\nxz",
        ),
        (
            "unshare --pid --fork --mount-proc sh -c 'sandboxctl cp zstd web:/www; sandboxctl cp web:/www/zstd back'; cat back",
            "zstd",
        ),
    ])
    .await?;
    for target in ["/run/app", "/var/run/app"] {
        let script = format!(
            "sandboxctl run --name fixed --read-only -v app:{target} {image} >/dev/null
             sandboxctl cp gzip fixed:/var/run/app/; sandboxctl cp xz fixed:/run/app
             sandboxctl exec fixed cat /run/app/gzip /run/app/xz; sandboxctl rm --volumes fixed"
        );
        ctl.expect(&[(&script, "gzip\nxz\nfixed")]).await?;
    }
    Ok(())
}

/// Turns the archive `saved` into the OCI layout `layout`, with zstd layers, behind an index whose
/// first entry is for another machine.
pub(crate) const TO_LAYOUT: &str = r#"rm -rf parts layout; mkdir -p parts layout/blobs/sha256; tar -C parts -xf saved
    blob() {
        sum=$(sha256sum <$1 | cut -c-64); cp $1 layout/blobs/sha256/$sum
        echo "{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"sha256:$sum\", \"size\": $(stat -c %s $1)${3:-}}"
    }
    layers=$(for layer in $(grep -o '[0-9a-f]*\.tar' parts/manifest.json); do
        zstd -qf parts/$layer -o layer; blob layer layer.v1.tar+zstd; done | paste -sd,)
    config=$(ls parts/*[0-9a-f].json); machine=$(grep -o '"architecture":"[a-z0-9]*"' $config)
    echo "{\"schemaVersion\": 2, \"config\": $(blob $config config.v1+json), \"layers\": [$layers]}" >manifest
    echo '{}' >other
    echo "{\"schemaVersion\": 2, \"manifests\": [
        $(blob other manifest.v1+json ', "platform": {"os": "linux", "architecture": "mips64le"}'),
        $(blob manifest manifest.v1+json ", \"platform\": {\"os\": \"linux\", $machine}")]}" >list
    name=$(grep -o 'localhost/[a-z0-9:]*' parts/manifest.json)
    notes=", \"annotations\": {\"org.opencontainers.image.ref.name\": \"1\", \"io.containerd.image.name\": \"$name\"}"
    echo "{\"schemaVersion\": 2, \"manifests\": [$(blob list index.v1+json "$notes")]}" >layout/index.json
    echo '{"imageLayoutVersion": "1.0.0"}' >layout/oci-layout"#;

pub(crate) async fn loads(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let ways = [
        "sandboxctl load - <saved",
        "gzip <saved | sandboxctl load /dev/stdin",
        "zstd -q <saved >packed; sandboxctl load packed",
        "xz -0 <saved | sandboxctl load -",
        "bzip2 <saved >packed; sandboxctl load packed",
        "sandboxctl load layout",
        "tar -C layout -cf packed .; sandboxctl load packed",
        "tar -cz layout | sandboxctl load -",
        // Without its end blocks.
        "tar -C parts -b1 -c . | head -c -1024 >packed; sandboxctl load packed",
        "tar -C parts -b1 -c . | head -c -1024 | gzip | sandboxctl load -",
        // As Docker 25 saves it, with both listings.
        "cp -r layout/* parts; tar -C parts -c . | sandboxctl load -",
    ];
    for (number, way) in ways.into_iter().enumerate() {
        let name = format!("localhost/way:{number}");
        CustomImage::new(&name, number.to_string()).write(&testbed.scratch("saved"))?;
        ctl.shell(TO_LAYOUT).await?;
        let run = format!(
            "sandboxctl run --name web {name} >/dev/null; sandboxctl exec web cat /stamp; sandboxctl rm web"
        );
        ctl.expect(&[(way, &name), (&run, &format!("{number}web"))]).await?;
    }

    CustomImage::new("localhost/bad:1", "bad").write(&testbed.scratch("saved"))?;
    ctl.shell(TO_LAYOUT).await?;
    let before = testbed.traces().await?;
    let last = "$(grep -o '[0-9a-f]*\\.tar' parts/manifest.json | tail -1)";
    for (spoil, cause) in [
        ("echo '<html>' >bad", "not a tar archive"),
        ("head -c 100k saved >bad", "cut short"),
        ("gzip <saved | head -c -4 >bad", "bad"),
        ("tar -cf bad manifest", "neither"),
        (&format!("tar -C parts --exclude {last} -cf bad ."), "lacks"),
        (&format!("echo >>parts/{last}; tar -C parts -cf bad ."), "does not match its digest"),
        ("head -c 17M /dev/zero >layout/index.json; tar -C layout -cf bad .", "limit of 16 MiB"),
    ] {
        ctl.shell(spoil).await?;
        let load = format!("load {}", testbed.scratch("bad").display());
        ctl.refused(&load, 2, cause).await?;
        ctl.refused(&load, 2, "/bad").await?;
    }
    ensure!(testbed.traces().await?.is_subset(&before), "a bad archive has left something");
    ensure!(ctl.json::<ImageInfo>("image inspect localhost/bad:1").await.is_err());
    Ok(())
}

//! `cp`.

use crate::harness::engines::Kind;
use crate::harness::{Node, Ran, peak_resident};

pub fn files_and_directories_are_copied_both_ways(kind: Kind) {
    let node = Node::on(kind);
    let turn = node.idle("");
    turn.host(
        "mkdir -p 'a dir/sub'; head -c 5M /dev/urandom > 'a dir/sub/big'; echo 'echo ran' > 'a dir/run'; chmod +x 'a dir/run'
        ln -s sub/big 'a dir/link'; touch 'a dir/zero'
        $AGENTNODE cp 'a dir' $T:/tmp; $AGENTNODE cp 'a dir/run' $T:renamed; $AGENTNODE cp 'a dir/.' $T:~/new/
        $AGENTNODE cp \"$T:/tmp/a dir\" back; diff -r --no-dereference 'a dir' back; test -x back/run
        $AGENTNODE cp $T:renamed .; cmp renamed 'a dir/run'",
    );
    assert_eq!(
        turn.sh("./renamed; ls -A ~/new").ok(),
        "ran\nlink\nrun\nsub\nzero\n"
    );
}

#[test]
fn a_copy_in_stays_in_the_writable_places_and_destroys_nothing() {
    let node = Node::new();
    let turn = node.idle("--disk 5m");
    node.host("mkdir -p d/.git d/file; touch a d/.env d/.git/config d/file/inner d/kept; head -c 6M /dev/zero > big");
    turn.sh("mkdir -p e/a; echo work > e/file").ok();
    for place in ["/etc/a", "../etc", "/tmp/../usr/a"] {
        turn.agentnode(&format!("cp a $T:{place}"))
            .fails(2, "not a place that a turn can write");
    }
    turn.agentnode("cp missing $T:").fails(1, "No such file");
    turn.agentnode("cp a b").fails(2, "exactly one");
    turn.agentnode("cp ../state $T:")
        .fails(1, "agentnode's own state");
    turn.agentnode("cp big $T:").fails(1, "leaves room for");
    turn.agentnode("cp d/. $T:e")
        .fails(1, "/workspace/e/file is not a directory");
    turn.agentnode("cp a $T:e/file/a")
        .fails(1, "not a directory");
    turn.agentnode("cp a $T:e").fails(1, "Is a directory");
    turn.agentnode("cp d $T:")
        .fails(0, "as they may hold secrets");
    assert_eq!(
        turn.sh("cat e/file; ls -A d; find . -name '.agentnode*'")
            .ok(),
        "work\nfile\nkept\n"
    );
    turn.agentnode("cp d/.env $T:").ok();
    node.write(
        "../state/policy.toml",
        "[workspace]\nfiles = []\noutputs = []",
    );
    turn.agentnode("cp a $T:")
        .fails(1, "your ceiling doesn't allow copying");
    turn.agentnode("cp $T:e/file .")
        .fails(1, "your ceiling doesn't allow copying");
}

#[test]
fn a_copy_out_writes_nothing_outside_its_place_and_nothing_sensitive_unasked() {
    let node = Node::new().with_repository(&[("full/mine", "mine")]);
    let turn = node.idle("--workspace .");
    turn.sh("cd /tmp; mkdir -p out/.git full workflows; touch out/.git/config out/ok full/mine workflows/x.yml; mkfifo out/pipe
        ln -s /etc out/absolute; ln -s ../../x out/above; ln -s ok out/inside").ok();
    turn.agentnode("cp $T:/tmp/out ../out").fails(0, "left out");
    assert_eq!(node.host("ls -A ../out"), "inside\nok\n");
    turn.agentnode("cp $T:/tmp/out/above .")
        .fails(1, "it is a link");
    turn.agentnode("cp $T:/tmp/missing .")
        .fails(1, "no such file");
    turn.agentnode("cp $T:/tmp/full .")
        .fails(1, "is there already");
    turn.agentnode("cp $T:/tmp/workflows .github/")
        .fails(1, "would run or obey `.github/workflows/x.yml`");
    turn.agentnode("cp $T:/tmp/out/ok .git/hooks/pre-commit")
        .fails(1, "would run or obey");
    assert_eq!(node.host("git status --short; cat full/mine"), "mine");
    turn.agentnode("cp --apply-sensitive $T:/tmp/workflows .github/")
        .ok();
}

#[test]
fn a_large_file_passes_in_flat_memory() {
    let node = Node::new();
    let turn = node.idle("");
    node.host("truncate -s 300M big");
    for words in ["cp big $T:", "cp $T:big back"] {
        Ran::of(&mut node.in_memory_cap(&words.replace("$T", &turn.id))).ok();
    }
    node.host("cmp big back");
    assert!(peak_resident(turn.runner().unwrap().as_raw_nonzero()) < 30_000);
}
